{{- /* Refuses what cannot work and the schema cannot express, before anything is applied. It renders nothing. */}}
{{- $groups := include "kvtier.groups" . | fromJson }}
{{- if not $groups }}
{{- fail "no model is given; add --set model=NAME, with a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct" }}
{{- end }}

{{- $workers := 0 }}
{{- range $groups }}
{{- $workers = add $workers .replicas }}
{{- include "kvtier.checkEngine" . }}
{{- include "kvtier.checkUnits" . }}
{{- include "kvtier.checkMemory" . }}
{{- include "kvtier.checkRequests" (list .path .resources) }}
{{- include "kvtier.checkDisk" . }}
{{- include "kvtier.checkVolumes" (list .path . (include "kvtier.workerMounts" (list $ (omit . "volumeMounts")))) }}
{{- include "kvtier.checkAutoscaling" (list $ .) }}
{{- include "kvtier.checkClaims" (list $ .) }}
{{- include "kvtier.checkDiskKey" (list $ .) }}
{{- end }}

{{- include "kvtier.checkRouter" .Values.router }}
{{- $needed := dig "min_workers" 1 (.Values.router.settings | default dict) | int }}
{{- if and (gt $needed 1) (ge $needed $workers) }}
{{- fail (printf "router.settings.min_workers is %d, but there are %d workers, so no router would be ready while one restarts; lower it" $needed $workers) }}
{{- end }}

{{- $auth := .Values.auth }}
{{- if and $auth.allowOpenAccess $auth.tenantsSecret }}
{{- fail "auth.allowOpenAccess would ignore the tenants in auth.tenantsSecret; give only one of them" }}
{{- end }}
{{- include "kvtier.checkSecret" (list $ (include "kvtier.credentialsSecret" .) (include "kvtier.credentialKeys" .)) }}
{{- if not $auth.allowOpenAccess }}
{{- include "kvtier.checkSecret" (list $ (include "kvtier.tenantsSecret" .) "tenants.yaml") }}
{{- end }}
{{- include "kvtier.checkSecret" (list $ .Values.tls.routerSecret (.Values.monitoring.serviceMonitor | empty | ternary "tls.crt tls.key" "tls.crt tls.key ca.crt")) }}
{{- $workerTls := include "kvtier.workerTlsSecret" . }}
{{- if and .Values.tls.workerSecret (not $workerTls) }}
{{- fail "tls.mutual is false, so the certificate in tls.workerSecret would be ignored; give only one of them" }}
{{- end }}
{{- include "kvtier.checkSecret" (list $ $workerTls "tls.crt tls.key ca.crt") }}
{{- $diskKey := include "kvtier.diskKeySecret" . }}
{{- if and (.Values.diskEncryption).keySecret (not $diskKey) }}
{{- fail "diskEncryption.enabled is false, so the key in diskEncryption.keySecret would be ignored; give only one of them" }}
{{- end }}
{{- include "kvtier.checkSecret" (list $ $diskKey "disk-key") }}
{{- include "kvtier.checkGitOps" . }}
{{- range $groups }}
{{- include "kvtier.checkSecret" (list $ .hubTokenSecret "token") }}
{{- end }}

{{- range $protocol, $ingress := .Values.ingress }}
{{- if and $ingress.enabled (not $ingress.host) }}
{{- fail (printf "ingress.%s is enabled without a host; set ingress.%s.host" $protocol $protocol) }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
{{- include "kvtier.checkApi" (list $ "monitoring.serviceMonitor" "monitoring.coreos.com/v1" "the Prometheus Operator") }}
{{- end }}
{{- if .Values.monitoring.alerts }}
{{- include "kvtier.checkApi" (list $ "monitoring.alerts" "monitoring.coreos.com/v1" "the Prometheus Operator") }}
{{- end }}
