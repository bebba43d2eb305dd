{{/* The checks of a group. `path` is where its values are: `worker`, or `groups.NAME`. */}}

{{- define "kvtier.checkEngine" -}}
{{- if not .model }}
{{- fail (printf "%s has no model; set %s.model, or model for all groups" .path .path) }}
{{- end }}
{{- if regexMatch `^[.~]` .model }}
{{- fail (printf "the model %q is a relative path; give a hub name, or the absolute path of a folder from %s.volumeMounts" .model .path) }}
{{- end }}
{{- $gpus := int .gpus }}
{{- range $kind := list "limits" "requests" }}
{{- if hasKey (get ($.resources | default dict) $kind | default dict) $.gpuResource }}
{{- fail (printf "%s.resources.%s has %s; give the number as %s.gpus" $.path $kind $.gpuResource $.path) }}
{{- end }}
{{- end }}
{{- if eq .engine "vllm" }}
{{- range $setting := list "context_length" "cuda_graphs" "threads" "max_batch_tokens" }}
{{- if hasKey ($.settings | default dict) $setting }}
{{- fail (printf "%s.settings.%s is not for the engine vllm; give vLLM's own option in %s.vllmArgs" $.path $setting $.path) }}
{{- end }}
{{- end }}
{{- $values := dict "--model" "model" "--revision" "revision" "--served-model-name" "servedModelName" "--block-size" "settings.block_size" }}
{{- range .vllmArgs }}
{{- if regexMatch `^-[-\w.]+\s` (toString .) }}
{{- fail (printf "%s.vllmArgs has %q as one argument; write = in place of the space" $.path .) }}
{{- end }}
{{- $flag := toString . | splitList "=" | first | replace "_" "-" }}
{{- with get $values $flag }}
{{- fail (printf "%s.vllmArgs has %s, which the chart must know; give it as the value %s" $.path $flag .) }}
{{- end }}
{{- end }}
{{- if not (or $gpus .image) }}
{{- fail (printf "%s.gpus is 0, and the vLLM image needs a GPU; raise it, or set %s.image to a CPU build" .path .path) }}
{{- end }}
{{- $shards := include "kvtier.givenShards" . }}
{{- $stages := include "kvtier.stages" . | int }}
{{- if mod $gpus $stages }}
{{- fail (printf "%s.vllmArgs has %d pipeline stages, but %s.gpus is %d; give each stage the same number" .path $stages .path $gpus) }}
{{- end }}
{{- if and $gpus $shards (ne $shards (div $gpus $stages | toString)) }}
{{- fail (printf "%s.vllmArgs has a tensor-parallel size of %s, but %s.gpus is %d; set only gpus" .path $shards .path $gpus) }}
{{- end }}
{{- if gt (include "kvtier.vllmFlag" (list . "--data[-_]parallel[-_]size|-dp") | int) 1 }}
{{- fail (printf "%s.vllmArgs has a data-parallel size, but routers find one worker in a pod; raise %s.replicas instead" .path .path) }}
{{- end }}
{{- else if gt $gpus 1 }}
{{- fail (printf "%s.gpus is %d, but the engine kvtier uses one GPU a worker; add replicas, or set engine to vllm" .path $gpus) }}
{{- else if .vllmArgs }}
{{- fail (printf "%s.vllmArgs is given, but the engine is kvtier; set engine to vllm, or empty the list" .path) }}
{{- end }}
{{- end }}

{{- define "kvtier.checkUnits" -}}
{{- range $key, $size := dict "hostCache" .hostCache "diskCache" .diskCache "modelCache.size" .modelCache.size }}
{{- $bytes := include "kvtier.givenBytes" $size | int64 }}
{{- if and $bytes (lt $bytes 1048576) (not (kindIs "string" $size)) }}
{{- fail (printf "%s.%s is %d bytes; add a unit, as in %dGi" $.path $key $bytes $bytes) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Both pools are allocated in full at start, and the processes need about 1 GiB more. Weights are not known here. */}}
{{- define "kvtier.checkMemory" -}}
{{- $limits := (.resources | default dict).limits | default dict }}
{{- $needed := include "kvtier.givenBytes" .hostCache | add 1073741824 }}
{{- $parts := printf "%s.hostCache (%s)" .path (include "kvtier.text" .hostCache) }}
{{- $device := eq (toString .deviceCache) "auto" | ternary "1Gi" .deviceCache }}
{{- if eq (include "kvtier.bytes" $device) "0" }}
{{- fail (printf "%s.deviceCache cannot be 0, because running requests live in it; give a size or auto" .path) }}
{{- end }}
{{- if not .gpus }}
{{- $needed = include "kvtier.bytes" $device | add $needed }}
{{- $parts = printf "%s, deviceCache (%s, which on CPU is memory)" $parts (include "kvtier.text" $device) }}
{{- end }}
{{- if and $limits.memory (gt $needed (include "kvtier.bytes" $limits.memory | int64)) }}
{{- fail (printf "%s and 1Gi for the processes need %s, above the memory limit of %s; lower the budgets, or raise %s.resources.limits.memory" $parts (include "kvtier.quantity" $needed) (include "kvtier.text" $limits.memory) .path) }}
{{- end }}
{{- end }}

{{/* (list path resources). Lowering only a limit can leave the chart's own request above it. */}}
{{- define "kvtier.checkRequests" -}}
{{- $resources := last . | default dict }}
{{- range $name := list "cpu" "memory" }}
{{- $request := get ($resources.requests | default dict) $name }}
{{- $limit := get ($resources.limits | default dict) $name }}
{{- if and $request $limit (gt (include "kvtier.amount" $request | float64) (include "kvtier.amount" $limit | float64)) }}
{{- fail (printf "%s.resources requests %v of %s, above its limit of %v; lower the request" (first $) $request $name $limit) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes `router`. */}}
{{- define "kvtier.checkRouter" -}}
{{- $resources := include "kvtier.routerResources" . | fromJson }}
{{- $count := int (.processes | default 1) }}
{{- with ($resources.limits | default dict).cpu }}
{{- if and (gt $count 1) (lt (include "kvtier.amount" . | float64) (float64 $count)) }}
{{- fail (printf "router.processes is %d, but its limit is %v of cpu; each process needs a core, so raise the limit or use fewer" $count .) }}
{{- end }}
{{- end }}
{{- include "kvtier.checkRequests" (list "router" $resources) }}
{{- end }}

{{- define "kvtier.checkDisk" -}}
{{- $isHostPath := eq .disk.type "hostPath" }}
{{- if and $isHostPath (not .disk.hostPath) }}
{{- fail (printf "%s.disk.type is hostPath; set %s.disk.hostPath to a folder on the nodes" .path .path) }}
{{- end }}
{{- if and .disk.hostPath (not $isHostPath) }}
{{- fail (printf "%s.disk.hostPath is given, but the type is %s; set %s.disk.type to hostPath, or empty the path" .path .disk.type .path) }}
{{- end }}
{{- $needed := include "kvtier.volumeBytes" . | int64 }}
{{- if gt $needed (include "kvtier.bytes" .disk.size | int64) }}
{{- fail (printf "%s.diskCache (%s) and the model cache need %s, above the volume of %s; lower diskCache or modelCache.size, or raise %s.disk.size" .path (include "kvtier.text" .diskCache) (include "kvtier.quantity" $needed) .disk.size .path) }}
{{- end }}
{{- end }}

{{/* (list path own ourMounts). A StatefulSet can take such pods and never make them, or swap a volume for its claim. */}}
{{- define "kvtier.checkVolumes" -}}
{{- $path := first . }}
{{- $own := index . 1 }}
{{- $names := list }}
{{- $folders := list }}
{{- range fromYamlArray (last .) }}
{{- $names = append $names .name }}
{{- $folders = append $folders .mountPath }}
{{- end }}
{{- range $own.volumes }}
{{- if has .name $names }}
{{- fail (printf "%s.volumes has %s, but the pod already has a volume of that name; rename it" $path .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- end }}
{{- range $own.volumeMounts }}
{{- if not (has .name $names) }}
{{- fail (printf "%s.volumeMounts has %s, but the pod has no such volume; add it to %s.volumes" $path .name $path) }}
{{- end }}
{{- $folder := toString .mountPath | clean }}
{{- if has $folder $folders }}
{{- fail (printf "%s.volumeMounts has %s, where the pod already has a volume; remove it, or choose another path" $path $folder) }}
{{- end }}
{{- $folders = append $folders $folder }}
{{- end }}
{{- end }}

{{/* (list $ group) */}}
{{- define "kvtier.checkAutoscaling" -}}
{{- $ := first . }}
{{- $path := (last .).path }}
{{- $replicas := int (last .).replicas }}
{{- with (last .).autoscaling }}
{{- if .enabled }}
{{- if not (and .prometheusUrl $.Values.monitoring.serviceMonitor) }}
{{- fail (printf "%s.autoscaling reads the queue time from Prometheus; set %s.autoscaling.prometheusUrl and monitoring.serviceMonitor" $path $path) }}
{{- end }}
{{- if or (lt $replicas 1) (gt $replicas (int .maxReplicas)) }}
{{- fail (printf "%s.replicas is %d, and is the autoscaler's minimum; it must be from 1 to autoscaling.maxReplicas (%d)" $path $replicas (int .maxReplicas)) }}
{{- end }}
{{- include "kvtier.checkApi" (list $ (print $path ".autoscaling") "keda.sh/v1alpha1" "KEDA") }}
{{- end }}
{{- end }}
{{- end }}

{{/* Whoever gives the credentials and renders without a cluster relies on every rendering being the same. */}}
{{- define "kvtier.checkGitOps" -}}
{{- $missing := list }}
{{- if and (include "kvtier.workerTlsSecret" .) (not .Values.tls.workerSecret) }}
{{- $missing = append $missing "tls.workerSecret to a Secret with tls.crt, tls.key and ca.crt (or, with a service mesh, tls.mutual to false)" }}
{{- end }}
{{- if and (include "kvtier.diskKeySecret" .) (not (.Values.diskEncryption).keySecret) }}
{{- $missing = append $missing "diskEncryption.keySecret to a Secret with disk-key (or diskEncryption.enabled to false)" }}
{{- end }}
{{- if and $missing .Values.auth.credentialsSecret (not (include "kvtier.seesCluster" .)) }}
{{- fail (printf "without a cluster to look at, each rendering would make new keys; set %s. docs/operating/kubernetes.md has the commands, under GitOps. To preview a `helm upgrade`, use --dry-run=server" (join ", and " $missing)) }}
{{- end }}
{{- end }}
