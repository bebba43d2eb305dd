{{/* A worker's pod. Each template takes (list $ group). */}}

{{- define "kvtier.workerArgs" -}}
{{- $ := first . }}
{{- $group := last . -}}
- worker
- --name=$(POD_NAME)
- --bind=$(POD_IP)
- --grpc-port=50061
- --peer-port=50062
- --health-port=50063
{{- if eq $group.disk.type "hostPath" }}
- --data-dir=/var/lib/kvtier/{{ $.Release.Namespace }}/$(POD_NAME)
{{- else }}
- --data-dir=/var/lib/kvtier
{{- end }}
- --worker-token-file=/etc/kvtier/credentials/worker-token
{{- if include "kvtier.diskKeySecret" $ }}
- --disk-key-file=/etc/kvtier/disk-key/disk-key
{{- end }}
{{- if include "kvtier.workerTlsSecret" $ }}
{{ include "kvtier.workerTlsArgs" . }}
{{- end }}
{{- if eq $group.engine "vllm" }}
- --engine=vllm
{{- else }}
{{- /* Not auto: a worker that cannot see its GPU must fail, and not serve from the CPU. */}}
- --device={{ if $group.gpus }}cuda{{ else }}cpu{{ end }}
{{- end }}
{{- $settings := merge (pick $group "model" "revision" "adapters") (dict "served_model_name" $group.servedModelName) }}
{{- include "kvtier.flags" $settings }}
{{- range $flag, $_ := include "kvtier.templates" $group | fromJson }}
- --{{ $flag }}=/etc/kvtier/templates/{{ $flag }}
{{- end }}
{{- if ne (toString $group.deviceCache) "auto" }}
{{- include "kvtier.flags" (dict "device_cache" $group.deviceCache) }}
{{- end }}
{{- include "kvtier.flags" (dict "host_cache" (include "kvtier.hostCache" $group) "disk_cache" (include "kvtier.diskCache" .)) }}
{{- include "kvtier.flags" (mergeOverwrite (dict "log_format" "json") ($group.settings | default dict)) }}
{{- $vllmArgs := $group.vllmArgs | default list }}
{{- $shards := div $group.gpus (include "kvtier.stages" $group) }}
{{- if and (gt $shards 1) (not (include "kvtier.givenShards" $group)) }}
{{- $vllmArgs = concat (list "--tensor-parallel-size" $shards) $vllmArgs }}
{{- end }}
{{- with $vllmArgs }}
- "--"
{{- range . }}
{{ include "kvtier.arg" . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvtier.workerEnv" -}}
{{- $group := last . }}
{{- $env := list }}
{{- range $name, $field := dict "POD_NAME" "metadata.name" "POD_IP" "status.podIP" }}
{{- $env = append $env (dict "name" $name "valueFrom" (dict "fieldRef" (dict "fieldPath" $field))) }}
{{- end }}
{{- /* torch looks up the user's name, and the pod's user may have none. */}}
{{- $plain := dict "HOME" "/tmp" "USER" "kvtier" "HF_HUB_DISABLE_TELEMETRY" "1" }}
{{- $_ := set $plain "HF_HUB_CACHE" (empty $group.modelCache.existingClaim | ternary "/var/lib/kvtier/models" "/var/cache/kvtier") }}
{{- if eq $group.engine "vllm" }}
{{- /* On the volume, so that a restart does not compile again. */}}
{{- $_ := set $plain "VLLM_CACHE_ROOT" "/var/lib/kvtier/compiled/vllm" }}
{{- $_ := set $plain "TRITON_CACHE_DIR" "/var/lib/kvtier/compiled/triton" }}
{{- end }}
{{- range $name, $value := $plain }}
{{- $env = append $env (dict "name" $name "value" $value) }}
{{- end }}
{{- with $group.hubTokenSecret }}
{{- $env = append $env (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
{{- end }}
{{- include "kvtier.env" (list $env $group.env) }}
{{- end }}

{{- define "kvtier.workerMounts" -}}
{{- $group := last . -}}
- {name: data, mountPath: /var/lib/kvtier}
- {name: tmp, mountPath: /tmp}
{{ include "kvtier.secretMount" "credentials" }}
{{- if include "kvtier.diskKeySecret" (first .) }}
{{ include "kvtier.secretMount" "disk-key" }}
{{- end }}
{{- if include "kvtier.workerTlsSecret" (first .) }}
{{ include "kvtier.secretMount" "worker-tls" }}
{{- end }}
{{- if include "kvtier.templates" $group | fromJson }}
- {name: kvtier-templates, mountPath: /etc/kvtier/templates, readOnly: true}
{{- end }}
{{- if $group.modelCache.existingClaim }}
- {name: model-cache, mountPath: /var/cache/kvtier}
{{- end }}
{{- if eq $group.engine "vllm" }}
- {name: shm, mountPath: /dev/shm}
{{- end }}
{{- with $group.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "kvtier.workerVolumes" -}}
{{- $ := first . }}
{{- $group := last . }}
{{- $disk := $group.disk -}}
- {name: tmp, emptyDir: {}}
{{ include "kvtier.secretVolume" (list "credentials" (include "kvtier.credentialsSecret" $) "worker-token") }}
{{- with include "kvtier.diskKeySecret" $ }}
{{ include "kvtier.secretVolume" (list "disk-key" . "disk-key") }}
{{- end }}
{{- with include "kvtier.workerTlsSecret" $ }}
{{ include "kvtier.secretVolume" (list "worker-tls" . "tls.crt" "tls.key" "ca.crt") }}
{{- end }}
{{- if eq $disk.type "hostPath" }}
{{- /* Not DirectoryOrCreate: root would own that folder, and it could be on the node's boot disk. */}}
- name: data
  hostPath: {path: {{ toJson $disk.hostPath }}, type: Directory}
{{- else if and (eq $disk.type "ephemeral") $disk.storageClass }}
- name: data
  ephemeral:
    volumeClaimTemplate:
      spec:
        {{- include "kvtier.claim" $disk | nindent 8 }}
{{- else if eq $disk.type "ephemeral" }}
- name: data
  emptyDir: {sizeLimit: {{ toJson $disk.size }}}
{{- end }}
{{- with include "kvtier.templates" $group | fromJson }}
- name: kvtier-templates
  downwardAPI:
    items:
      {{- range $flag, $_ := . }}
      - {path: {{ $flag }}, fieldRef: {fieldPath: "metadata.annotations['kvtier/{{ $flag }}']"}}
      {{- end }}
{{- end }}
{{- with $group.modelCache.existingClaim }}
- name: model-cache
  persistentVolumeClaim: {claimName: {{ toJson . }}}
{{- end }}
{{- if eq $group.engine "vllm" }}
{{- /* For vLLM's ranks, within the pod's memory limit. Our host pool is a memfd, and does not use it. */}}
- {name: shm, emptyDir: {medium: Memory}}
{{- end }}
{{- with $group.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "kvtier.workerResources" -}}
{{- $group := last . }}
{{- $limits := dict }}
{{- if $group.gpus }}
{{- $_ := set $limits $group.gpuResource $group.gpus }}
{{- end }}
{{- $requests := dict }}
{{- if and (eq $group.disk.type "ephemeral") (not $group.disk.storageClass) }}
{{- $_ := set $requests "ephemeral-storage" $group.disk.size }}
{{- end }}
{{- mergeOverwrite (dict "limits" $limits "requests" $requests) ($group.resources | default dict) | toYaml }}
{{- end }}

{{/* The port opens when the model is loaded. It is one of its own, for the kubelet's probe cannot speak TLS. */}}
{{- define "kvtier.workerProbe" -}}
grpc: {port: 50063}
timeoutSeconds: 5
{{- end }}

{{/* This one takes a group's `disk`. */}}
{{- define "kvtier.claim" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ toJson . }}
{{- end }}
resources:
  requests:
    storage: {{ toJson .size }}
{{- end }}
