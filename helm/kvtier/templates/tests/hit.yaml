{{- $models := list }}
{{- range include "kvtier.groups" . | fromJson }}
{{- if .replicas }}
{{- $models = append $models .servedName }}
{{- end }}
{{- end }}
{{- $tls := .Values.tls.routerSecret }}
{{- $keyed := not .Values.auth.allowOpenAccess -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "kvtier.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvtier.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "kvtier.pod" (list . (omit .Values.router "affinity")) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "kvtier.container" (list . .Values.router "cpu") | nindent 6 }}
      command: [python3, -c, {{ .Files.Get "files/see_a_hit.py" | replace "$" "$$" | toJson }}]
      args:
        - --url=http{{ if $tls }}s{{ end }}://{{ include "kvtier.routersHost" . }}:8080
        {{- include "kvtier.arg" (print "--models=" (uniq $models | toJson)) | nindent 8 }}
        {{- if $tls }}
        - --certificate=/etc/kvtier/tls/tls.crt
        {{- end }}
      {{- if $keyed }}
      env:
        - name: KVTIER_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ include "kvtier.tenantsSecret" . | toJson }}, key: api-key, optional: true}
      {{- end }}
      resources:
        requests: {cpu: 50m}
        limits: {cpu: 500m, memory: 128Mi}
      {{- if $tls }}
      volumeMounts:
        {{- include "kvtier.secretMount" "tls" | nindent 8 }}
  volumes:
    {{- include "kvtier.secretVolume" (list "tls" $tls "tls.crt") | nindent 4 }}
      {{- end }}
