{{- /*
The certificate that routers and workers show each other, and its authority, whose key no pod gets. The authority stays
when the certificate is renewed, so pods with the old one and the new one trust each other.
*/}}
{{- $name := include "kvtier.workerTlsSecret" . }}
{{- if and $name (not .Values.tls.workerSecret) }}
{{- $host := include "kvtier.workersHost" . }}
{{- $authorityName := print (include "kvtier.name" .) "-mutual-ca" }}
{{- $authority := dict }}
{{- with lookup "v1" "Secret" .Release.Namespace $authorityName }}
{{- include "kvtier.checkSecret" (list $ $authorityName "ca.crt ca.key") }}
{{- $authority = buildCustomCert (get .data "ca.crt") (get .data "ca.key") }}
{{- else }}
{{- $authority = genCAWithKey $authorityName 36500 (genPrivateKey "ecdsa") }}
{{- include "kvtier.hookSecret" (list . $authorityName (dict "ca.crt" $authority.Cert "ca.key" $authority.Key) dict) }}
{{- end }}

{{- $due := true }}
{{- with lookup "v1" "Secret" .Release.Namespace $name }}
{{- /* A Secret without the annotation is not ours to replace. */}}
{{- $renewFrom := dig "metadata" "annotations" "kvtier/renew-from" "" . }}
{{- $otherAuthority := ne (dig "data" "ca.crt" "" .) (b64enc $authority.Cert) }}
{{- $due = and $renewFrom (or $otherAuthority (ge (dateInZone "2006-01-02" now "UTC") $renewFrom)) }}
{{- end }}
{{- if $due }}
{{- $issued := genSignedCertWithKey (print (include "kvtier.name" .) "-pods") nil (list $host) 1826 $authority (genPrivateKey "ecdsa") }}
{{- $data := dict "tls.crt" $issued.Cert "tls.key" $issued.Key "ca.crt" $authority.Cert }}
{{- $renewFrom := dateInZone "2006-01-02" (dateModify "8760h" now) "UTC" }}
{{- include "kvtier.hookSecret" (list . $name $data (dict "kvtier/renew-from" $renewFrom)) }}
{{- end }}
{{- end }}
