{{- $router := .Values.router }}
{{- $tls := .Values.tls }}
{{- $workerTls := include "kvtier.workerTlsSecret" . }}
{{- $selector := include "kvtier.selector" (list . "router") }}
{{- $scheme := empty $tls.routerSecret | ternary "HTTP" "HTTPS" }}
{{- $secrets := list (concat (list "credentials" (include "kvtier.credentialsSecret" .)) (include "kvtier.credentialKeys" . | splitList " ")) }}
{{- if not .Values.auth.allowOpenAccess }}
{{- $secrets = append $secrets (list "tenants" (include "kvtier.tenantsSecret" .) "tenants.yaml") }}
{{- end }}
{{- with $tls.routerSecret }}
{{- /* Whole, for its ca.crt is optional. */}}
{{- $secrets = append $secrets (list "tls" .) }}
{{- end }}
{{- with $workerTls }}
{{- $secrets = append $secrets (list "worker-tls" . "tls.crt" "tls.key" "ca.crt") }}
{{- end }}
{{- $mounts := "- {name: tmp, mountPath: /tmp}" }}
{{- range $secrets }}
{{- $mounts = print $mounts "\n" (include "kvtier.secretMount" (first .)) }}
{{- end }}
{{- include "kvtier.checkVolumes" (list "router" $router $mounts) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvtier.name" . }}-router
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvtier.labels" (list . "router") | nindent 4 }}
spec:
  replicas: {{ int $router.replicas }}
  strategy:
    {{- /* All at once: when old and new pods cannot connect, the old routers are about to lose their workers. */}}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  {{- /* No router is ready before a worker is. */}}
  {{- $startupSeconds := 0 }}
  {{- range include "kvtier.groups" . | fromJson }}
  {{- $startupSeconds = max $startupSeconds .startupSeconds }}
  {{- end }}
  progressDeadlineSeconds: {{ add $startupSeconds 600 }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "kvtier.podMetadata" (list . $router $selector) | nindent 6 }}
    spec:
      {{- include "kvtier.pod" (list . $router) | nindent 6 }}
      {{- include "kvtier.spread" (list $router $selector) | nindent 6 }}
      {{- /* New connections still arrive until every node has taken the pod out of the Service. */}}
      {{- $leaveSeconds := min $router.drainSeconds 10 }}
      terminationGracePeriodSeconds: {{ add $leaveSeconds $router.drainSeconds 30 }}
      {{- if $tls.routerSecret }}
      {{- /* `kvtier admin` in the pod must call a name in the certificate, even while no router is ready. */}}
      hostAliases:
        - {ip: 127.0.0.1, hostnames: [{{ include "kvtier.routersHost" . }}]}
      {{- end }}
      containers:
        - name: router
          {{- include "kvtier.container" (list . $router "cpu") | nindent 10 }}
          command: [kvtier]
          args:
            - router
            - --grpc-port=50051
            - --http-port=8080
            - --worker-dns={{ include "kvtier.workersHost" . }}:50061
            - --data-dir=/tmp/kvtier
            - --drain-s={{ int $router.drainSeconds }}
            {{- if gt (int $router.processes) 1 }}
            - --processes={{ int $router.processes }}
            {{- end }}
            {{- range include "kvtier.credentialKeys" . | splitList " " }}
            - --{{ . }}-file=/etc/kvtier/credentials/{{ . }}
            {{- end }}
            {{- if .Values.auth.allowOpenAccess }}
            - --allow-open-access
            {{- else }}
            - --tenants=/etc/kvtier/tenants/tenants.yaml
            - --no-edit-tenants
            {{- end }}
            {{- if $tls.routerSecret }}
            - --tls-cert=/etc/kvtier/tls/tls.crt
            - --tls-key=/etc/kvtier/tls/tls.key
            {{- end }}
            {{- if $workerTls }}
            {{- include "kvtier.workerTlsArgs" . | nindent 12 }}
            - --worker-tls-name={{ include "kvtier.workersHost" . }}
            {{- end }}
            {{- /* Not the pod's address: `kubectl port-forward` and `kvtier admin` in the pod come over loopback. */}}
            {{- $settings := mergeOverwrite (dict "bind" "0.0.0.0" "log_format" "json") ($router.settings | default dict) }}
            {{- if .Values.auth.allowOpenAccess }}
            {{- /* A router without keys refuses other names than these, and than those that end as a cluster's do. */}}
            {{- $hosts := list (print (include "kvtier.name" .) "." .Release.Namespace) }}
            {{- if (.Values.ingress.http).enabled }}
            {{- $hosts = append $hosts .Values.ingress.http.host }}
            {{- end }}
            {{- $_ := set $settings "allowed_hosts" (concat $hosts ($settings.allowed_hosts | default list)) }}
            {{- end }}
            {{- include "kvtier.flags" $settings | trim | nindent 12 }}
          env:
            {{- $env := list (dict "name" "HOME" "value" "/tmp") }}
            {{- /* For `kvtier admin` in the pod. */}}
            {{- $env = append $env (dict "name" "KVTIER_ADMIN_TOKEN_FILE" "value" "/etc/kvtier/credentials/admin-token") }}
            {{- $env = append $env (dict "name" "KVTIER_SECRET_NAME" "value" (include "kvtier.tenantsSecret" .)) }}
            {{- if $tls.routerSecret }}
            {{- $env = append $env (dict "name" "KVTIER_ROUTER" "value" (print (include "kvtier.routersHost" .) ":50051")) }}
            {{- $env = append $env (dict "name" "KVTIER_TLS_CA" "value" "/etc/kvtier/tls/ca.crt") }}
            {{- end }}
            {{- include "kvtier.env" (list $env $router.env) | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          resources:
            {{- include "kvtier.routerResources" $router | fromJson | toYaml | nindent 12 }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote $leaveSeconds }}]
          volumeMounts:
            {{- $mounts | nindent 12 }}
            {{- with $router.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $secrets }}
        {{- include "kvtier.secretVolume" . | nindent 8 }}
        {{- end }}
        {{- with $router.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
