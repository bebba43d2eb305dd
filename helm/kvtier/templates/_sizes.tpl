{{/* Sizes that follow from others. */}}

{{/*
A group's --host-cache. A worker finds its own memory limit. Without one it cannot know how many pods share its node.
*/}}
{{- define "kvtier.hostCache" -}}
{{- if and (eq (toString .hostCache) "auto") (not ((.resources | default dict).limits | default dict).memory) -}}
16Gi
{{- else }}
{{- include "kvtier.text" .hostCache }}
{{- end }}
{{- end }}

{{/*
(list $ group). Its --disk-cache. A worker cannot find that itself: an emptyDir, a hostPath or a local-path claim shows
the node's whole disk as free. The sizes of `disk_dirs` are not known here.
*/}}
{{- define "kvtier.diskCache" -}}
{{- $group := last . }}
{{- if and (eq (toString $group.diskCache) "auto") (not ($group.settings | default dict).disk_dirs) }}
{{- $volume := include "kvtier.bytes" $group.disk.size | int64 }}
{{- range include "kvtier.claimSizes" . | fromJson }}
{{- $volume = min $volume . }}
{{- end }}
{{- $room := include "kvtier.volumeBytes" $group | sub $volume }}
{{- /* 5% is for the file system. Where 100Gi fits, a store of that size may be there, and must open whole. */}}
{{- $bytes := div $volume 20 | sub $room }}
{{- if ge $room 107374182400 }}
{{- $bytes = max $bytes 107374182400 }}
{{- end }}
{{- /* A worker refuses a tier that cannot hold a block. */}}
{{- if lt $bytes 268435456 }}0{{ else }}{{ include "kvtier.quantity" $bytes }}{{ end }}
{{- else }}
{{- include "kvtier.text" $group.diskCache }}
{{- end }}
{{- end }}

{{/* The bytes of a budget that the values fix. `auto` takes only what is left, so it needs none. */}}
{{- define "kvtier.givenBytes" -}}
{{- if eq (toString .) "auto" }}0{{ else }}{{ include "kvtier.bytes" . }}{{ end }}
{{- end }}

{{/* The bytes that a group's values reserve on a worker's volume. */}}
{{- define "kvtier.volumeBytes" -}}
{{- $tier := (.settings | default dict).disk_dirs | empty | ternary .diskCache 0 }}
{{- $models := or .modelCache.existingClaim (hasPrefix "/" .model) | empty | ternary .modelCache.size 0 }}
{{- add (include "kvtier.givenBytes" $tier) (include "kvtier.bytes" $models) }}
{{- end }}

{{/* (list $ group). The bytes of each claim that it has already, as JSON. They are used again at the size that they have. */}}
{{- define "kvtier.claimSizes" -}}
{{- $ := first . }}
{{- $sizes := dict }}
{{- if eq (last .).disk.type "persistent" }}
{{- $name := include "kvtier.groupName" (list $ (last .).name) }}
{{- range (lookup "v1" "PersistentVolumeClaim" $.Release.Namespace "").items }}
{{- if and (regexMatch (printf "^data-%s-[0-9]+$" $name) .metadata.name) (not .metadata.deletionTimestamp) }}
{{- $size := max (include "kvtier.bytes" .spec.resources.requests.storage) (dig "status" "capacity" "storage" 0 . | include "kvtier.bytes") }}
{{- $_ := set $sizes .metadata.name (toString $size) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $sizes }}
{{- end }}

{{/* Takes `router`, and gives its resources as JSON: so much for each process, except where the values say otherwise. */}}
{{- define "kvtier.routerResources" -}}
{{- $count := int (.processes | default 1) }}
{{- $requests := dict "cpu" $count "memory" (printf "%dGi" $count) }}
{{- $defaults := dict "requests" $requests "limits" (dict "memory" (mul $count 4 | printf "%dGi")) }}
{{- $resources := dict }}
{{- range $kind, $given := .resources }}
{{- $_ := mergeOverwrite (get $defaults $kind) $given | set $resources $kind }}
{{- end }}
{{- /* Kubernetes would read a limit of null as 0. */}}
{{- include "kvtier.dropNulls" $resources }}
{{- toJson $resources }}
{{- end }}
