{{- /* ingress-nginx can refuse a dot in a Prefix. A whole method matches however a controller reads the other type. */}}
{{- $methods := list "/kvtier.v1.Inference/Generate" "/grpc.health.v1.Health/Check" "/grpc.health.v1.Health/Watch" }}
{{- $methods = append $methods "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" }}
{{- $paths := dict "http" (list "/v1" "/tokenize" "/detokenize") "grpc" $methods }}
{{- range $protocol, $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "kvtier.name" $ }}-{{ $protocol }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvtier.labels" (list $ "router") | nindent 4 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - hosts: [{{ toJson $ingress.host }}]
      secretName: {{ toJson . }}
  {{- end }}
  rules:
    - host: {{ toJson $ingress.host }}
      http:
        paths:
          {{- range get $paths $protocol }}
          - path: {{ . }}
            pathType: {{ eq $protocol "http" | ternary "Prefix" "ImplementationSpecific" }}
            backend:
              service:
                name: {{ include "kvtier.name" $ }}
                port: {name: {{ $protocol }}}
          {{- end }}
{{- end }}
{{- end }}
