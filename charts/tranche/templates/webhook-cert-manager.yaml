{{- with .Values.webhook.certManager }}
{{- if .enabled }}
{{- $issuer := .issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "kind" "Issuer" "name" "tranche" }}
# The API server trusts a lasting authority, so that it needs no news of each renewal.
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "tranche.metadata" (list $ "tranche-self-signed" true) }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "tranche.metadata" (list $ "tranche-authority" true) }}
spec:
  isCA: true
  commonName: tranche-authority
  secretName: tranche-authority
  duration: 87600h
  privateKey: {rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: tranche-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "tranche.metadata" (list $ "tranche" true) }}
spec:
  ca: {secretName: tranche-authority}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "tranche.metadata" (list $ "tranche" true) }}
spec:
  secretName: tranche-tls
  dnsNames: [{{ printf "tranche.%s.svc" $.Release.Namespace | quote }}]
  usages: [digital signature, key encipherment, server auth]
  issuerRef: {{ toJson $issuer }}
{{- end }}
{{- end }}
