{{- /*
The API server refuses a tenants Secret from `kvtier admin` unless the file that it replaces is the one that the change
started from. A change by hand leaves the annotations as they are, or removes them, and is not checked.

CEL has no hash, so the checksum is how often each digit occurs in the file's base64. A rule may cost 1,000,000, and
counting one digit in a full Secret costs 140,000, so each rule counts four.
*/}}
{{- $api := "admissionregistration.k8s.io/v1" }}
{{- if and (.Capabilities.APIVersions.Has (print $api "/ValidatingAdmissionPolicy")) (not .Values.auth.allowOpenAccess) (not .Values.auth.skipAdmissionPolicy) }}
{{- $name := printf "%s-tenants.%s" (include "kvtier.name" .) .Release.Namespace }}
{{- $digits := splitList "" "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/" }}
apiVersion: {{ $api }}
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "kvtier.labels" (list . "auth") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        resourceNames: [{{ include "kvtier.tenantsSecret" . | quote }}]
        operations: [UPDATE]
  matchConditions:
    - name: from-kvtier-admin
      expression: >-
        object.metadata.?annotations[?'kvtier/base-checksum'].hasValue() &&
        ['kvtier/version', 'kvtier/base-checksum'].exists(key,
        object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
    - name: changes-the-file
      expression: object.?data[?'tenants.yaml'] != oldObject.?data[?'tenants.yaml']
  variables:
    - name: file
      expression: oldObject.?data[?'tenants.yaml'].orValue('')
    - name: counts
      expression: object.metadata.annotations['kvtier/base-checksum'].split(' ')
  validations:
    {{- range $rule, $group := chunk 4 $digits }}
    {{- $checks := list }}
    {{- range $number, $digit := $group }}
    {{- $checks = append $checks (printf "size(variables.file.findAll('[%s]')) == int(variables.counts[%d])" $digit (add (mul $rule 4) $number)) }}
    {{- end }}
    - expression: {{ join " && " $checks | quote }}
      message: >-
        this change started from an older tenants file, and would undo a later one. Wait until `kvtier admin status`
        shows the Secret's file, and run the command again with --force. To put an old file back on purpose, remove the
        annotation kvtier/base-checksum.
    {{- end }}
---
apiVersion: {{ $api }}
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "kvtier.labels" (list . "auth") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
