{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "kvtier.labels" (list . "monitoring") | fromYaml) ($monitoring.labels | default dict) }}
{{- if $monitoring.serviceMonitor }}
---
{{- /* Routers report for the workers too. */}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kvtier.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kvtier.selector" (list . "router") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: {{ include "kvtier.credentialsSecret" . | toJson }}, key: metrics-token}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "kvtier.job" . | quote }}}
      {{- if .Values.tls.routerSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "kvtier.routersHost" . }}
        {{- /* Not tls.crt: Prometheus and the routers do not get a renewed one at the same moment. */}}
        ca:
          secret: {name: {{ toJson .Values.tls.routerSecret }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kvtier.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvtier.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  kvtier.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
