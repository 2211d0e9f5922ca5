{{- /* Which releases every node carries. */ -}}

{{- define "braid.tag" -}}
{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "braid.image" -}}
{{ required "set image.repository to where you pushed Braid's image" .Values.image.repository }}:{{ include "braid.tag" . }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- /*
The images that upgrades have replaced, newest first, as JSON. The DaemonSet in the cluster is their record.
An image that no pod could start, such as a mistyped tag, is left out, or it would hold up every new node.
*/ -}}
{{- define "braid.previousImages" -}}
{{- $images := list }}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace "braid-installer" }}
  {{- $replaced := (first .spec.template.spec.containers).image }}
  {{- if ne $replaced (include "braid.image" $) }}
    {{- $running := list }}
    {{- range (lookup "v1" "Pod" $.Release.Namespace "").items }}
      {{- $container := first .spec.containers }}
      {{- if and (eq $container.name "installer") (eq $container.image $replaced) }}
        {{- $status := dig "status" "containerStatuses" (list dict) . | first }}
        {{- $running = append $running (hasKey (dig "state" dict $status) "running") }}
      {{- end }}
    {{- end }}
    {{- /* A pool that has scaled to zero has no pods, and its queued jobs still need the release. */}}
    {{- if or (empty $running) (has true $running) }}{{ $images = list $replaced }}{{ end }}
  {{- end }}
  {{- range .spec.template.spec.initContainers }}
    {{- if hasPrefix "previous-" .name }}{{ $images = append $images .image }}{{ end }}
  {{- end }}
{{- end }}
{{- $images = without (uniq $images) (include "braid.image" .) }}
{{- slice $images 0 (min (len $images) .Values.previousReleases | int) | toJson }}
{{- end }}

{{- /* The init containers' names and images, as JSON. */ -}}
{{- define "braid.otherReleases" -}}
{{- $releases := dict }}
{{- if not .Values.uninstall }}
  {{- range $index, $image := include "braid.previousImages" . | fromJsonArray }}
    {{- $_ := set $releases (print "previous-" $index) $image }}
  {{- end }}
  {{- range $index, $name := compact .Values.extraReleases }}
    {{- $image := regexMatch "[/:]" $name | ternary (trim $name) (print $.Values.image.repository ":" (trim $name)) }}
    {{- $_ := set $releases (print "extra-" $index) $image }}
  {{- end }}
{{- end }}
{{- toJson $releases }}
{{- end }}
