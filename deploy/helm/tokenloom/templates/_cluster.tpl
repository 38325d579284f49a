{{/*
Joins the cluster file in `config` with `models` and `tenants` of the values. Takes the root, and
gives JSON with:

  models     by their keys in Kubernetes, each as "tokenloom.model" gives it
  tenants    by name
  settings   the file's top-level keys
  isDeclared whether the routers need a file, and not only the models' names
  hasKeys    whether the routers check API keys
*/}}
{{- define "tokenloom.cluster" -}}
{{- $keys := .Files.Get "file-keys.yaml" | fromYaml }}
{{- $file := include "tokenloom.readFile" (list . $keys) | fromJson }}
{{- $inFile := $file.models | default dict }}
{{- $inValues := dict }}
{{- $named := dict }}
{{- range $key, $own := .Values.models }}
  {{- /* Helm adds the default model to everybody's values. */}}
  {{- $default := dict "smol" (dict "source" "HuggingFaceTB/SmolLM2-135M-Instruct") }}
  {{- $isDefault := deepEqual (dict $key $own) $default }}
  {{- if and $own (not (and $inFile $isDefault)) }}
    {{- $_ := set $inValues $key $own }}
    {{- $_ := set $named (toString ($own.name | default $key)) true }}
  {{- end }}
{{- end }}
{{- range $name, $_ := $inFile }}
  {{- if not (hasKey $named $name) }}
    {{- if hasKey $inValues $name }}
      {{- fail (printf "models.%s has another name in the values; change its key there" $name) }}
    {{- end }}
    {{- $_ := set $inValues $name dict }}
  {{- end }}
{{- end }}

{{- $models := dict }}
{{- $names := list }}
{{- $isDeclared := not (empty $file) }}
{{- range $key, $own := $inValues }}
  {{- $model := include "tokenloom.model" (list $ $keys $file $key $own) | fromJson }}
  {{- if not (regexMatch "^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$" $key) }}
    {{- if not (hasKey $inFile $key) }}
      {{- fail (print "models." $key ": a key is up to 32 small letters, digits and dashes; "
          "put anything else in `name`") }}
    {{- end }}
    {{- $stem := regexReplaceAll "[^a-z0-9]+" (lower $key) "-" | trunc 23 }}
    {{- $key = printf "%s-%s" (trimAll "-" $stem) (sha256sum $key | trunc 8) | trimPrefix "-" }}
  {{- end }}
  {{- $_ := set $models $key $model }}
  {{- $names = append $names $model.name }}
  {{- $isDeclared = or $isDeclared (not (empty $model.declared)) }}
{{- end }}

{{- $tenants := dict }}
{{- range $tables := list $file.tenants .Values.tenants }}
  {{- range $name, $table := $tables }}
    {{- if kindIs "invalid" $table }}
      {{- $_ := unset $tenants $name }}
    {{- else }}
      {{- $where := printf "tenants.%s." $name }}
      {{- $given := include "tokenloom.table" (list $where $table $keys.tenant dict) | fromJson }}
      {{- $tenant := get $tenants $name | default dict }}
      {{- range $key, $value := $given }}{{ $_ := set $tenant $key $value }}{{ end }}
      {{- $_ := set $tenants $name $tenant }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $name, $tenant := $tenants }}
  {{- include "tokenloom.checkTenant" (list $name $tenant $names) }}
{{- end }}
{{- $hasKeys := not (empty (or $tenants $file.api_key)) }}
{{- toJson (dict "models" $models "tenants" $tenants "settings" (omit $file "models" "tenants")
    "isDeclared" (or $isDeclared $hasKeys) "hasKeys" $hasKeys) }}
{{- end }}

{{/* Takes the root and file-keys.yaml. Gives `config` as JSON, with its top level checked. */}}
{{- define "tokenloom.readFile" -}}
{{- $root := first . }}
{{- $keys := last . }}
{{- $file := dict }}
{{- with $root.Values.config }}
  {{- if or (not (kindIs "string" .)) (not (regexMatch "[=[]" (toString .))) }}
    {{- fail "config takes the text of a cluster file: use --set-file config=cluster.toml" }}
  {{- end }}
  {{- /* Through tpl, so that a Helm without fromToml can render the rest of the chart. */}}
  {{- $context := dict "text" . "Template" $root.Template }}
  {{- $file = tpl "{{ fromToml .text | toJson }}" $context | fromJson }}
{{- end }}
{{- with $file.Error }}
  {{- /* The parser's own message may quote an API key. */}}
  {{- $line := regexFind "line [0-9]+" . }}
  {{- fail (printf "config is not valid TOML: see %s" ($line | default "tokenloom doctor")) }}
{{- end }}
{{- $known := concat $keys.top $keys.model }}
{{- range list $keys.worker $keys.router $keys.frontend }}
  {{- $known = concat $known .list .switch .value }}
{{- end }}
{{- /* These are true of the chart too. */}}
{{- range $key, $value := dict "host" "0.0.0.0" "port" $root.Values.ports.http "http" true }}
  {{- if eq (toJson (get $file $key)) (toJson $value) }}{{ $_ := unset $file $key }}{{ end }}
{{- end }}
{{- $file = include "tokenloom.table" (list "" $file $known $keys) | fromJson }}
{{- if and (hasKey $file "version") (ne (toString $file.version) "1") }}
  {{- fail (printf "this chart reads version 1 of the cluster file, not %v" $file.version) }}
{{- end }}
{{- range $key := list "models" "tenants" }}
  {{- if not (kindIs "map" (get $file $key | default dict)) }}
    {{- fail (printf "%s takes a table for each, as in [%s.NAME]" $key $key) }}
  {{- end }}
{{- end }}
{{- if or $file.aliases (and $file.source (not $file.models)) }}
  {{- fail "give each model a [models.NAME] table, with its source and its aliases" }}
{{- end }}
{{- include "tokenloom.checkTexts" (list "" "api_key" ($file.api_key | default list)) }}
{{- toJson $file }}
{{- end }}

{{/*
Takes the root, file-keys.yaml, the file, and a model's key and entry in the values. Gives JSON with
the keys of `worker` in the values, and:

  name, source, args, drainSeconds, isOnDemand, idleSeconds, prefillWorkers
  declared   what the routers' file says of it, besides its source
  ignored    the entry's keys that mean nothing
*/}}
{{- define "tokenloom.model" -}}
{{- $root := index . 0 }}
{{- $keys := index . 1 }}
{{- $file := index . 2 }}
{{- $key := index . 3 }}
{{- $own := index . 4 }}
{{- $name := toString ($own.name | default $key) }}
{{- $where := printf "models.%s." $name }}
{{- $known := concat $keys.model $keys.worker.list $keys.worker.switch $keys.worker.value }}
{{- $ofChart := list "name" "replicas" "gpus" "gpuResource" "flags" "chatTemplate" "resources"
    "loadSeconds" "nodeSelector" "tolerations" "autoscaling" }}

{{- /* Values that were valid must stay so, and unknown keys were never refused there. */}}
{{- $inValues := dict }}
{{- $ignored := list }}
{{- range $each, $value := $own }}
  {{- if has (replace "-" "_" $each) (append $known "alias") }}
    {{- $_ := set $inValues $each $value }}
  {{- else if not (has $each $ofChart) }}
    {{- $ignored = append $ignored (printf "models.%s.%s" $key $each) }}
  {{- end }}
{{- end }}

{{- $settings := dict }}
{{- range $each, $value := $file }}
  {{- if has $each $known }}{{ $_ := set $settings $each $value }}{{ end }}
{{- end }}
{{- $table := get ($file.models | default dict) $name | default dict }}
{{- range $table := list $table $inValues }}
  {{- $given := include "tokenloom.table" (list $where $table $known $keys) | fromJson }}
  {{- range $each, $value := $given }}{{ $_ := set $settings $each $value }}{{ end }}
{{- end }}

{{- $model := mergeOverwrite (deepCopy $root.Values.worker) $own }}
{{- if $model.chatTemplate }}{{ $_ := unset $settings "chat_template" }}{{ end }}
{{- $source := required (printf "models.%s needs a source" $key) $settings.source }}
{{- /* A source in the values was written for the pods, and may be in the image. */}}
{{- include "tokenloom.checkPaths"
    (list $where (omit $settings (ternary "" "source" (empty $own.source)))) }}
{{- include "tokenloom.checkNumbers" (list $where $settings
    (list "workers" "cpus") (list "idle_seconds" "load_seconds" "drain_seconds")) }}
{{- if and (hasKey $settings "workers") (not (hasKey $own "replicas")) }}
  {{- $_ := set $model "replicas" $settings.workers }}
{{- end }}
{{- if and (hasKey $settings "gpus") (not (hasKey $own "gpus")) }}
  {{- $_ := set $model "gpus" $settings.gpus }}
{{- end }}
{{- if and $settings.cpus (not (dig "limits" "cpu" "" ($own.resources | default dict))) }}
  {{- $cores := dict "limits" (dict "cpu" (toString $settings.cpus)) }}
  {{- $_ := mergeOverwrite $model (dict "resources" $cores) }}
{{- end }}

{{- $prefillWorkers := dig "prefill_workers" 0 $settings }}
{{- if not (regexMatch "^[0-9]+$" (toJson $prefillWorkers)) }}
  {{- fail (printf "%sprefill_workers takes a whole number from 0" $where) }}
{{- else if not $prefillWorkers }}
{{- else if ne (dig "role" "both" $settings) "both" }}
  {{- fail (printf "%sprefill_workers gives each worker its role; leave out role" $where) }}
{{- else if not (and (dig "kv_transfer" true $settings) (dig "prefix_cache" true $settings)) }}
  {{- fail (printf "%sprefill_workers needs kv_transfer and prefix_cache; leave them on" $where) }}
{{- else if and (not $model.autoscaling.enabled) (ge (int $prefillWorkers) (int $model.replicas)) }}
  {{- fail (printf "%sprefill_workers are some of the workers, so give at least %d of those"
      $where (add1 $prefillWorkers)) }}
{{- else }}
  {{- $_ := unset $settings "role" }}
{{- end }}
{{- $_ := set $model "prefillWorkers" $prefillWorkers }}

{{- $isOnDemand := eq (dig "load" "" $settings) "on-demand" }}
{{- $idleSeconds := dig "idle_seconds" 300 $settings | ceil }}
{{- if $isOnDemand }}
  {{- if not $root.Values.monitoring.serviceMonitor }}
    {{- fail (printf "%sload: on-demand needs monitoring.serviceMonitor" $where) }}
  {{- else if gt $idleSeconds 3600.0 }}
    {{- fail (printf "%sidle_seconds: an autoscaler waits for at most 3600" $where) }}
  {{- end }}
{{- end }}

{{- include "tokenloom.checkTexts" (list $where "aliases" ($settings.aliases | default list)) }}
{{- $_ := set $model "name" $name }}
{{- $_ := set $model "source" $source }}
{{- $args := include "tokenloom.args" (list $where $settings $keys.worker $model.flags) }}
{{- $_ := set $model "args" (fromJsonArray $args) }}
{{- $_ := set $model "drainSeconds" (dig "drain_seconds" 30 $settings | ceil) }}
{{- $_ := set $model "isOnDemand" $isOnDemand }}
{{- $_ := set $model "idleSeconds" $idleSeconds }}
{{- /* With lora, a call to an adapter's name wakes its model. */}}
{{- $_ := set $model "declared" (pick $settings "aliases" "load" "load_seconds" "lora") }}
{{- $_ := set $model "ignored" $ignored }}
{{- toJson $model }}
{{- end }}

{{/*
Takes the models. Gives JSON with one for each Deployment, by its key, and with `modelKey` in each.
A model with prefill workers has two, of which only the one that decodes follows the queue.
*/}}
{{- define "tokenloom.deployments" -}}
{{- $deployments := dict }}
{{- range $key, $model := . }}
  {{- $_ := set $deployments $key (set $model "modelKey" $key) }}
  {{- with $model.prefillWorkers }}
    {{- if hasKey $ (print $key "-prefill") }}
      {{- fail (printf "models.%s-prefill: that key is for the prefill workers of %s" $key $key) }}
    {{- end }}
    {{- $own := dict "replicas" . "args" (append $model.args "--role=prefill") }}
    {{- $prefill := mergeOverwrite (deepCopy $model) $own }}
    {{- $_ := set $prefill.autoscaling "enabled" false }}
    {{- $_ := set $deployments (print $key "-prefill") $prefill }}
    {{- $_ := set $model "replicas" (sub $model.replicas .) }}
    {{- $_ := set $model "args" (append $model.args "--role=decode") }}
  {{- end }}
{{- end }}
{{- toJson $deployments }}
{{- end }}

{{/*
Takes the cluster. Gives the routers' file, which has only what they read, so that a change to a
worker's flag restarts no router. It writes JSON's texts, numbers and lists, which are TOML's too:
toToml would write a whole number of the values as a float.
*/}}
{{- define "tokenloom.routerFile" -}}
{{- $models := dict }}
{{- range .models }}
  {{- /* Several Deployments may serve one model. */}}
  {{- $earlier := get $models .name | default dict }}
  {{- $_ := set $models .name (merge $earlier .declared (dict "source" .source)) }}
{{- end -}}
version = 1
{{- with .settings.api_key }}
api_key = {{ toJson . }}
{{- end }}
{{- range $kind, $tables := dict "models" $models "tenants" .tenants }}
{{- range $name, $table := $tables }}

[{{ $kind }}.{{ toJson $name }}]
{{- range $key, $value := $table }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
{{ end }}
