{{/* Every group of workers by name, as JSON, each with all that it inherits. */}}
{{- define "kvtier.groups" -}}
{{- $given := deepCopy (.Values.groups | default dict) }}
{{- if and .Values.model (not (get $given "main")) }}
{{- $_ := set $given "main" dict }}
{{- end }}
{{- $groups := dict }}
{{- range $name, $own := $given }}
{{- if not (kindIs "invalid" $own) }}
{{- $group := mergeOverwrite (deepCopy $.Values.worker) (pick $.Values "engine") }}
{{- if not $own.model }}
{{- $group = mergeOverwrite $group (deepCopy (pick $.Values "model" "revision" "servedModelName" "adapters" "chatTemplate" "responseTemplate")) }}
{{- end }}
{{- $group = mergeOverwrite $group $own (dict "name" $name) }}
{{- include "kvtier.dropNulls" $group }}
{{- $_ := set $group "servedName" ($group.servedModelName | default $group.model) }}
{{- $_ := set $group "path" (hasKey ($.Values.groups | default dict) $name | ternary (print "groups." $name) "worker") }}
{{- $_ := set $groups $name $group }}
{{- end }}
{{- end }}
{{- toJson $groups }}
{{- end }}

{{/* In place. As elsewhere in Helm, null removes what would be inherited. */}}
{{- define "kvtier.dropNulls" -}}
{{- range $key, $value := . }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $ $key }}
{{- else if kindIs "map" $value }}
{{- include "kvtier.dropNulls" $value }}
{{- end }}
{{- end }}
{{- end }}

{{/*
A group's templates by flag, as JSON. They travel in its pods' annotations, so a change is a rollout, and a pod that
has not been replaced yet keeps the old ones.
*/}}
{{- define "kvtier.templates" -}}
{{- $templates := dict }}
{{- range $flag, $text := dict "chat-template" .chatTemplate "response-template" .responseTemplate }}
{{- if $text }}
{{- $_ := set $templates $flag $text }}
{{- end }}
{{- end }}
{{- toJson $templates }}
{{- end }}

{{/* (list group flags). The value that its `vllmArgs` give to one of the flags, which are a pattern. */}}
{{- define "kvtier.vllmFlag" -}}
{{- $found := regexFind (printf ` (%s)[ =]\S*` (last .)) (print " " (join " " (first .).vllmArgs)) }}
{{- regexReplaceAll `^ [^ =]+[ =]` $found "" }}
{{- end }}

{{/* A group's --tensor-parallel-size, if its `vllmArgs` give one. */}}
{{- define "kvtier.givenShards" -}}
{{- include "kvtier.vllmFlag" (list . "--tensor[-_]parallel[-_]size|-tp") }}
{{- end }}

{{- define "kvtier.stages" -}}
{{- include "kvtier.vllmFlag" (list . "--pipeline[-_]parallel[-_]size|-pp") | int | max 1 }}
{{- end }}

{{/* A worker waits 1.5 s for peers, chooses blocks and gives them, and flushes for up to 120 s. */}}
{{- define "kvtier.workerGraceSeconds" -}}
{{- dig "handover_timeout_s" 10 (.settings | default dict) | float64 | mulf 2 | ceil | int | add 140 }}
{{- end }}
