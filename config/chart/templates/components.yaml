{{- /* Each object of the components, in the release's namespace and with its values. */}}
{{- range $path, $_ := .Files.Glob "components/*" }}
{{- $text := $.Files.Get $path | replace "capve-system" (quote $.Release.Namespace) }}
{{- $text = $text | replace "${CAPVE_LOG_LEVEL:=info}" $.Values.logLevel }}
{{- $text = $text | replace "${CAPVE_LOG_FORMAT:=text}" $.Values.logFormat }}
{{- $text = $text | replace "${CAPVE_INSECURE_DIAGNOSTICS:=false}" (toString ($.Values.insecureDiagnostics | default false)) }}
{{- range splitList "\n---\n" $text }}
{{- $object := fromYaml . }}

{{- if eq $object.kind "CustomResourceDefinition" }}
{{- /* Removing a CRD would delete its objects, and their VMs with them. */}}
{{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- /* `clusterctl move` sees only the kinds that have this label. */}}
{{- $_ := set $object.metadata.labels "clusterctl.cluster.x-k8s.io" "" }}
{{- end }}

{{- if eq $object.kind "Deployment" }}
{{- $pod := $object.spec.template.spec }}
{{- $manager := first $pod.containers }}
{{- $_ := set $object.spec "replicas" $.Values.replicas }}
{{- $_ := set $manager "image" $.Values.image }}
{{- $_ := set $manager "args" (concat $manager.args $.Values.extraArgs) }}
{{- $_ := set $manager "resources" ($.Values.resources | default $manager.resources) }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{- $_ := set $pod $key . }}
{{- end }}
{{- end }}
{{- end }}

{{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
