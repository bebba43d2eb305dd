{{- $secure := not (empty .Values.tls.routerSecret) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvtier.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvtier.labels" (list . "router") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvtier.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ ternary "https" "kubernetes.io/h2c" $secure }}}
    - {name: http, port: 8080, targetPort: http, appProtocol: {{ ternary "https" "http" $secure }}}
---
{{- /* One for all groups, so that a new group restarts no router. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvtier.name" . }}-workers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvtier.labels" (list . "worker") | nindent 4 }}
spec:
  clusterIP: None
  {{- /* A router stops watching a worker that leaves DNS, and one that drains still needs it to name its peers. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "kvtier.selector" (list . "worker") | nindent 4 }}
  ports:
    {{- /* Even without `tls.mutual` it speaks TLS, and a service mesh would take a port of this name for plain gRPC. */}}
    - {name: grpc, port: 50061, targetPort: grpc, appProtocol: tcp}
    - {name: peer, port: 50062, targetPort: peer}
