{{/* What the pods of routers, workers and the test share. `own` is `router` or a group. */}}

{{/* (list $ own flavour) */}}
{{- define "kvtier.container" -}}
{{- $ := first . }}
{{- $tag := $.Values.image.tag | default $.Chart.AppVersion -}}
image: {{ (index . 1).image | default (printf "%s:%s-%s" $.Values.image.repository $tag (last .)) | toJson }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* (list $ own) */}}
{{- define "kvtier.pod" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
{{- /* A Service named kvtier-grpc or kvtier-http would set KVTIER_GRPC_PORT or KVTIER_HTTP_PORT to a URL. */}}
enableServiceLinks: false
{{- with $.Values.podSecurityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- $fields := list "nodeSelector" "affinity" "tolerations" "runtimeClassName" "priorityClassName" "serviceAccountName" }}
{{- $own := last . }}
{{- range $field := $fields }}
{{- with get $own $field }}
{{ toYaml (dict $field .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list $ own selector) */}}
{{- define "kvtier.podMetadata" -}}
{{- $own := index . 1 -}}
labels:
  {{- merge (fromYaml (last .)) (dict "kvtier/link" (include "kvtier.link" (first .))) ($own.podLabels | default dict) | toYaml | nindent 2 }}
{{- with $own.podAnnotations }}
{{- /* JSON, because a YAML block could lose or gain a line break at the end of a text. */}}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* (list own selector). A constraint that selects nothing is given the selector. */}}
{{- define "kvtier.spread" -}}
{{- $selector := dict "labelSelector" (dict "matchLabels" (fromYaml (last .))) }}
{{- $nodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
{{- $constraints := list }}
{{- range (first .).topologySpreadConstraints | default (list $nodes) }}
{{- $constraints = append $constraints (hasKey . "labelSelector" | ternary . (merge (dict) . $selector)) }}
{{- end }}
{{- toYaml (dict "topologySpreadConstraints" $constraints) }}
{{- end }}

{{/* (list volume secret key...). A pod gets only those keys, or without any all, in /etc/kvtier/VOLUME. */}}
{{- define "kvtier.secretVolume" -}}
- name: {{ first . }}
  secret:
    secretName: {{ index . 1 | toJson }}
    {{- /* Root owns the files, and without an fsGroup so does its group. The pod has only one user. */}}
    defaultMode: 0444
    {{- with slice . 2 }}
    items:
      {{- range . }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
    {{- end }}
{{- end }}

{{/* Never by subPath, which would keep a Secret's changes from the pod. */}}
{{- define "kvtier.secretMount" -}}
- {name: {{ . }}, mountPath: /etc/kvtier/{{ . }}, readOnly: true}
{{- end }}

{{- define "kvtier.workerTlsArgs" -}}
- --worker-tls-cert=/etc/kvtier/worker-tls/tls.crt
- --worker-tls-key=/etc/kvtier/worker-tls/tls.key
- --worker-tls-ca=/etc/kvtier/worker-tls/ca.crt
{{- end }}

{{/* (list ours theirs). The user's variable replaces ours: server-side apply refuses a name that comes twice. */}}
{{- define "kvtier.env" -}}
{{- $theirs := last . | default list }}
{{- $names := list }}
{{- range $theirs }}
{{- $names = append $names .name }}
{{- end }}
{{- $ours := list }}
{{- range first . }}
{{- if not (has .name $names) }}
{{- $ours = append $ours . }}
{{- end }}
{{- end }}
{{- concat $ours $theirs | toYaml }}
{{- end }}
