{{/* Checks against what the cluster has. Under `helm template` they pass. */}}

{{/* (list $ group). Kubernetes would refuse a changed claim template halfway through the upgrade. */}}
{{- define "kvtier.checkClaims" -}}
{{- $ := first . }}
{{- $group := last . }}
{{- $namespace := $.Release.Namespace }}
{{- $name := include "kvtier.groupName" (list $ $group.name) }}
{{- $persistent := eq $group.disk.type "persistent" }}
{{- with lookup "apps/v1" "StatefulSet" $namespace $name }}
{{- $live := "no claim" }}
{{- range .spec.volumeClaimTemplates }}
{{- $live = include "kvtier.describeClaim" (list .spec.resources.requests.storage .spec.storageClassName) }}
{{- end }}
{{- $wanted := ternary (include "kvtier.describeClaim" (list $group.disk.size $group.disk.storageClass)) "no claim" $persistent }}
{{- if ne $live $wanted }}
{{- fail (printf "%s.disk asks for %s, but the StatefulSet %s has %s, which Kubernetes cannot change; run `kubectl delete statefulset %s -n %s --cascade=orphan`, which keeps its pods and claims, and upgrade again" $group.path $wanted $name $live $name $namespace) }}
{{- end }}
{{- end }}
{{- $needed := include "kvtier.volumeBytes" $group | int64 }}
{{- range $claim, $size := include "kvtier.claimSizes" . | fromJson }}
{{- if gt $needed (int64 $size) }}
{{- fail (printf "%s.diskCache and the model cache need %s, but the claim %s already exists with %s; expand it, delete it, or lower diskCache" $group.path (include "kvtier.quantity" $needed) $claim (include "kvtier.quantity" $size)) }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list $ group). With a new key in place of a lost one, each worker would fail only at its next restart. */}}
{{- define "kvtier.checkDiskKey" -}}
{{- $ := first . }}
{{- $namespace := $.Release.Namespace }}
{{- $secret := include "kvtier.diskKeySecret" $ }}
{{- if and $secret (not ($.Values.diskEncryption).keySecret) (not (lookup "v1" "Secret" $namespace $secret)) }}
{{- $name := include "kvtier.groupName" (list $ (last .).name) }}
{{- range lookup "apps/v1" "StatefulSet" $namespace $name | dig "spec" "template" "spec" "volumes" list }}
{{- if and (eq .name "disk-key") .secret }}
{{- fail (printf "the StatefulSet %s encrypts with the Secret %s, and the chart would now make a new key; restore that Secret if it is gone, and name it in diskEncryption.keySecret if it is your own. docs/operating/runbook.md says what to do about a lost key" $name .secret.secretName) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list size class) */}}
{{- define "kvtier.describeClaim" -}}
a claim of {{ include "kvtier.bytes" (first .) | include "kvtier.quantity" }} in the class {{ last . | default "(default)" }}
{{- end }}

{{/* (list $ name keys). A Secret that is absent passes: an operator may be about to make it. */}}
{{- define "kvtier.checkSecret" -}}
{{- $name := index . 1 }}
{{- $keys := last . | splitList " " }}
{{- if $name }}
{{- with $secret := lookup "v1" "Secret" (first .).Release.Namespace $name }}
{{- range $keys }}
{{- if not (get ($secret.data | default dict) .) }}
{{- fail (printf "the Secret %s has no key %s; it needs %s" $name . (join ", " $keys)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list $ value api provider) */}}
{{- define "kvtier.checkApi" -}}
{{- $ := first . }}
{{- if and (include "kvtier.seesCluster" $) (not ($.Capabilities.APIVersions.Has (index . 2))) }}
{{- fail (printf "%s needs %s, but the cluster has no %s; install it first" (index . 1) (last .) (index . 2)) }}
{{- end }}
{{- end }}
