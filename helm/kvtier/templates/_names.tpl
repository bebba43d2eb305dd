{{/* Names and labels. Released ones never change: volumes, Secrets and selectors are found by them. */}}

{{/* (list name most): the name, or if it is too long or has a dot, its start and a digest of all of it. */}}
{{- define "kvtier.fit" -}}
{{- $name := first . }}
{{- $most := last . }}
{{- if or (gt (len $name) $most) (contains "." $name) }}
{{- $start := $name | replace "." "-" | trunc (sub $most 7 | int) }}
{{- printf "%s-%s" (regexReplaceAll "-+$" $start "") (sha256sum $name | trunc 6) }}
{{- else }}
{{- $name }}
{{- end }}
{{- end }}

{{/* It starts with a letter, as a Service's name must. */}}
{{- define "kvtier.name" -}}
{{- $release := .Release.Name }}
{{- include "kvtier.fit" (list (hasPrefix "kvtier" $release | ternary $release (print "kvtier-" $release)) 36) }}
{{- end }}

{{/* (list $ group). A StatefulSet of over 52 characters is accepted, but can make no pod. */}}
{{- define "kvtier.groupName" -}}
{{- include "kvtier.fit" (list (printf "%s-worker-%s" (include "kvtier.name" (first .)) (last .)) 52) }}
{{- end }}

{{- define "kvtier.workersHost" -}}
{{ include "kvtier.name" . }}-workers.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "kvtier.routersHost" -}}
{{ include "kvtier.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Prometheus's `job`, by which the rules tell fleets apart. */}}
{{- define "kvtier.job" -}}
{{ .Release.Namespace }}/{{ include "kvtier.name" . }}
{{- end }}

{{- define "kvtier.credentialsSecret" -}}
{{ .Values.auth.credentialsSecret | default (print (include "kvtier.name" .) "-credentials") }}
{{- end }}

{{- define "kvtier.tenantsSecret" -}}
{{ .Values.auth.tenantsSecret | default (print (include "kvtier.name" .) "-tenants") }}
{{- end }}

{{/* The next two are empty if the feature is off. A missing value is on: `--reuse-values` brings no new defaults. */}}
{{- define "kvtier.workerTlsSecret" -}}
{{- if dig "mutual" true .Values.tls }}
{{- .Values.tls.workerSecret | default (print (include "kvtier.name" .) "-mutual-tls") }}
{{- end }}
{{- end }}

{{- define "kvtier.diskKeySecret" -}}
{{- $encryption := .Values.diskEncryption | default dict }}
{{- if dig "enabled" true $encryption }}
{{- $encryption.keySecret | default (print (include "kvtier.name" .) "-disk-key") }}
{{- end }}
{{- end }}

{{/* The pods' label `kvtier/link`. Pods that differ in it cannot connect. Raise the number with the handshake. */}}
{{- define "kvtier.link" -}}
v2-{{ include "kvtier.workerTlsSecret" . | sha256sum | trunc 6 }}
{{- end }}

{{/* (list $ component), or (list $ "worker" group). */}}
{{- define "kvtier.selector" -}}
app.kubernetes.io/name: kvtier
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- if eq (len .) 3 }}
kvtier/group: {{ last . | quote }}
{{- end }}
{{- end }}

{{/* The same arguments. Pods and claims do not name the chart, so that a new chart version alone changes neither. */}}
{{- define "kvtier.labels" -}}
{{- $ := first . -}}
{{ include "kvtier.selector" . }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" | trunc 63 | quote }}
{{- end }}
