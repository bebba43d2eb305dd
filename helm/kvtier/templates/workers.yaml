{{- range $name, $group := include "kvtier.groups" . | fromJson }}
{{- $both := list $ $group }}
{{- $fullName := include "kvtier.groupName" (list $ $name) }}
{{- $selector := include "kvtier.selector" (list $ "worker" $name) }}
{{- if $group.gpus }}
{{- $taint := dict "key" $group.gpuResource "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $group "tolerations" (append ($group.tolerations | default list) $taint) }}
{{- end }}
{{- range $flag, $text := include "kvtier.templates" $group | fromJson }}
{{- $_ := set $group "podAnnotations" (set ($group.podAnnotations | default dict) (print "kvtier/" $flag) $text) }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $fullName }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvtier.labels" (list $ "worker" $name) | nindent 4 }}
spec:
  {{- if not $group.autoscaling.enabled }}
  replicas: {{ int $group.replicas }}
  {{- else if include "kvtier.seesCluster" $ }}
  {{- /* The autoscaler's count. Without the field, the upgrade that turns it on would leave one worker. */}}
  replicas: {{ lookup "apps/v1" "StatefulSet" $.Release.Namespace $fullName | dig "spec" "replicas" 0 | default $group.replicas | int }}
  {{- end }}
  serviceName: {{ include "kvtier.name" $ }}-workers
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "kvtier.podMetadata" (list $ $group $selector) | nindent 6 }}
    spec:
      {{- include "kvtier.pod" $both | nindent 6 }}
      {{- include "kvtier.spread" (list $group $selector) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "kvtier.workerGraceSeconds" $group }}
      {{- /* As process 1, a worker would ignore SIGTERM during a download, and reap no orphan of its engine. */}}
      shareProcessNamespace: true
      containers:
        - name: worker
          {{- $flavour := eq $group.engine "vllm" | ternary "vllm" (empty $group.gpus | ternary "cpu" "cuda") }}
          {{- include "kvtier.container" (list $ $group $flavour) | nindent 10 }}
          command: [kvtier]
          args:
            {{- include "kvtier.workerArgs" $both | nindent 12 }}
          env:
            {{- include "kvtier.workerEnv" $both | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50061}
            - {name: peer, containerPort: 50062}
            - {name: health, containerPort: 50063}
          resources:
            {{- include "kvtier.workerResources" $both | nindent 12 }}
          startupProbe:
            {{- include "kvtier.workerProbe" $both | nindent 12 }}
            periodSeconds: 5
            failureThreshold: {{ divf $group.startupSeconds 5 | ceil | int }}
          readinessProbe:
            {{- include "kvtier.workerProbe" $both | nindent 12 }}
            periodSeconds: 5
            {{- /*
            Traffic does not wait for this. Rollouts and node drains do, so that routers find the worker, through a DNS
            cache of 30 s, before the next one stops. Older Kubernetes ignores minReadySeconds under Parallel.
            */}}
            successThreshold: 7
          livenessProbe:
            {{- include "kvtier.workerProbe" $both | nindent 12 }}
            periodSeconds: 10
            {{- /* The port is closed while a worker flushes after its engine's death, and while it loads vLLM again. */}}
            {{- $reloadSeconds := eq $group.engine "vllm" | ternary $group.startupSeconds 0 }}
            failureThreshold: {{ divf (add 140 $reloadSeconds) 10 | ceil | int }}
          volumeMounts:
            {{- include "kvtier.workerMounts" $both | nindent 12 }}
      volumes:
        {{- include "kvtier.workerVolumes" $both | nindent 8 }}
  {{- if eq $group.disk.type "persistent" }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        {{- include "kvtier.claim" $group.disk | nindent 8 }}
  {{- end }}
{{- end }}
