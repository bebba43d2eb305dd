{{- if not .Values.auth.credentialsSecret }}
{{- $data := dict }}
{{- range include "kvtier.credentialKeys" . | splitList " " }}
{{- $_ := set $data . (randAlphaNum 48) }}
{{- end }}
{{- include "kvtier.generatedSecret" (list . (include "kvtier.credentialsSecret" .) $data) }}
{{- end }}

{{- if not (or .Values.auth.tenantsSecret .Values.auth.allowOpenAccess) }}
{{- $key := randAlphaNum 48 }}
{{- $tenant := dict "id" "default" "generation" (randAlphaNum 32 | sha256sum | trunc 16) "api_key_sha256" (list (sha256sum $key)) }}
{{- $file := print (toYaml (dict "tenants" (list $tenant))) "\n" }}
{{- include "kvtier.generatedSecret" (list . (include "kvtier.tenantsSecret" .) (dict "tenants.yaml" $file "api-key" $key)) }}
{{- end }}

{{- if and (include "kvtier.diskKeySecret" .) (not (.Values.diskEncryption).keySecret) }}
{{- $data := dict "disk-key" (print (randAlphaNum 64) "\n") }}
{{- include "kvtier.generatedSecret" (list . (include "kvtier.diskKeySecret" .) $data) }}
{{- end }}
