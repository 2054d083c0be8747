{{- /* The release's namespace, which is safe to put into any text once it is known to be a DNS label. */ -}}
{{- define "reconcilia.home" -}}
  {{- if not (regexMatch "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$" .Release.Namespace) -}}
    {{- fail (printf "%q is not a valid namespace" .Release.Namespace) -}}
  {{- end -}}
  {{- .Release.Namespace -}}
{{- end -}}

{{- /* Says whether `list` has the release's namespace, others, or both. An empty one stands for all. */ -}}
{{- define "reconcilia.choice" -}}
  {{- if not .list -}} all
  {{- else if not (has .home .list) -}} others
  {{- else if without .list .home -}} both
  {{- else -}} home
  {{- end -}}
{{- end -}}

{{- /* Puts `names` in the place of `placeholder` in the JSON `text`: as items of a list, or with commas in a flag. */ -}}
{{- define "reconcilia.expand" -}}
  {{- $items := .names | toJson | trimAll "[]" -}}
  {{- .text | replace (quote .placeholder) $items | replace .placeholder (join "," .names) -}}
{{- end -}}

{{- /* Lays `values` onto `deployment`, in place. */ -}}
{{- define "reconcilia.adjust" -}}
  {{- $values := .values -}}
  {{- $template := .deployment.spec.template -}}
  {{- $_ := set .deployment.spec "replicas" (int $values.replicaCount) -}}
  {{- range $field, $more := dict "labels" $values.podLabels "annotations" $values.podAnnotations -}}
    {{- if $more -}}
      {{- $_ := set $template.metadata $field (merge (get $template.metadata $field | default dict) $more) -}}
    {{- end -}}
  {{- end -}}
  {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" -}}
    {{- $_ := unset $template.spec $field -}}
    {{- with get $values $field -}}
      {{- $_ := set $template.spec $field . -}}
    {{- end -}}
  {{- end -}}
  {{- if and (not $values.fixedUser) $template.spec.securityContext -}}
    {{- $_ := set $template.spec "securityContext" (omit $template.spec.securityContext "runAsUser" "runAsGroup") -}}
  {{- end -}}
  {{- range $container := $template.spec.containers -}}
    {{- if eq $container.name "operator" -}}
      {{- $image := $values.image.repository -}}
      {{- with $values.image.tag }}{{ $image = printf "%s:%s" $image . }}{{ end -}}
      {{- with $values.image.digest }}{{ $image = printf "%s@%s" $image . }}{{ end -}}
      {{- $_ := set $container "image" $image -}}
      {{- $_ := unset $container "imagePullPolicy" -}}
      {{- with $values.image.pullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end -}}
      {{- $_ := set $container "resources" ($values.resources | default dict) -}}
      {{- with $values.extraArgs }}{{ $_ := set $container "args" (concat ($container.args | default list) .) }}{{ end -}}
      {{- with $values.extraEnv -}}
        {{- /* A variable of the same name gives way, since an apply refuses a name that comes twice. */ -}}
        {{- $given := dict -}}
        {{- range . }}{{ $_ := set $given .name true }}{{ end -}}
        {{- $env := list -}}
        {{- range $container.env }}{{ if not (hasKey $given .name) }}{{ $env = append $env . }}{{ end }}{{ end -}}
        {{- $_ := set $container "env" (concat $env .) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
