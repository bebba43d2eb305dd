{{/* Each is a key of the credentials Secret, and with -file a flag of the router. */}}
{{- define "kvtier.credentialKeys" -}}
salt-secret worker-token admin-token admin-read-token metrics-token
{{- end }}

{{/* Empty under `helm template`. With a cluster, even a namespace that does not exist yet gives a list. */}}
{{- define "kvtier.seesCluster" -}}
{{- if lookup "v1" "Service" .Release.Namespace "" }}true{{ end }}
{{- end }}

{{/* (list $ name data): a Secret that is made once. */}}
{{- define "kvtier.generatedSecret" -}}
{{- if not (lookup "v1" "Secret" (first .).Release.Namespace (index . 1)) }}
{{- include "kvtier.hookSecret" (append . dict) }}
{{- end }}
{{- end }}

{{/*
(list $ name data annotations)

It is a hook, so it belongs to no revision: no upgrade, rollback or uninstall can lose the salt or the disk key, or
bring back a key that was revoked. Without a cluster to look at, each rendering has new values. That Secret is immutable
and has a type of its own, so that applying it over any other fails and changes nothing.
*/}}
{{- define "kvtier.hookSecret" -}}
{{- $ := first . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ index . 1 }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvtier.selector" (list $ "auth") | nindent 4 }}
  annotations:
    {{- range $key, $value := last . }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
{{- if include "kvtier.seesCluster" $ }}
    helm.sh/hook: pre-install,pre-upgrade
type: Opaque
{{- else }}
    kvtier/warning: >-
      Rendered without a cluster, so its values differ each time. For GitOps, set auth.credentialsSecret,
      auth.tenantsSecret, tls.workerSecret and diskEncryption.keySecret.
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
immutable: true
type: kvtier/rendered-without-a-cluster
{{- end }}
data:
  {{- range $key, $value := index . 2 }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
