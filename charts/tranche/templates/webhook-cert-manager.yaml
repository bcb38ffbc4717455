{{- with .Values.webhook.certManager }}
{{- if .enabled }}
{{- $issuer := .issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "kind" "Issuer" "name" "tranche" }}
# The API server trusts a long-lived certificate authority, so renewals do not change the caBundle.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: tranche-self-signed
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: tranche-authority
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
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
metadata:
  name: tranche
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
spec:
  ca: {secretName: tranche-authority}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: tranche
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "tranche.labels" $ | nindent 4 }}
spec:
  secretName: tranche-tls
  dnsNames: [{{ printf "tranche.%s.svc" $.Release.Namespace | quote }}]
  usages: [digital signature, key encipherment, server auth]
  issuerRef: {{ toJson $issuer }}
{{- end }}
{{- end }}
