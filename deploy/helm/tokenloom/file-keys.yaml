# The keys of a cluster file, by whom they are for. A test compares them with the command line.
# A "list" may be repeated, a "switch" is true or false, and a "value" is a text or a number.
worker:
  list: [dry_sequence_breaker, lora, override_kv, override_tensor, plugin]
  switch: [cpu_moe, device_sampling, kv_transfer, log_requests, model_defaults, prefix_cache]
  value: [
    batch_tokens, chat_format, chat_template, chat_template_kwargs, default_seed, device, draft,
    draft_tokens, drain_seconds, dry_allowed_length, dry_base, dry_multiplier, dry_penalty_last_n,
    dynatemp_exponent, dynatemp_range, flash_attention, frequency_penalty, gpu_layers, gpu_share,
    host_memory_mb, image_max_tokens, image_min_tokens, kernels, kv_disk, kv_disk_mb, kv_host_mb,
    kv_layout, kv_listen, kv_tokens, kv_type, log_format, log_level, main_gpu, max_model_len,
    max_pause_ms, max_seqs, max_tokens, memory_share, min_p, mmproj, n_cpu_moe, pooling,
    presence_penalty, reasoning, reasoning_effort, repeat_last_n, repetition_penalty, revision,
    role, rope_freq_base, rope_freq_scale, rope_scale, rope_scaling, rpc, speculate, split_mode,
    temperature, tensor_split, threads, top_k, top_n_sigma, top_p, typical_p, xtc_probability,
    xtc_threshold, yarn_attn_factor, yarn_beta_fast, yarn_beta_slow, yarn_ext_factor, yarn_orig_ctx,
  ]
router:
  list: [expect]
  switch: [log_requests]
  value: [log_format, log_level, long_prompt_tokens, max_requests, policy, priority_scope]
frontend:
  list: [allow_origin, image_host]
  switch: [like_llama_server, log_requests, strict]
  value: [log_format, log_level]

# These do not become arguments.
top: [api_key, models, tenants, version]
model: [aliases, cpus, gpus, idle_seconds, load, load_seconds, prefill_workers, source, workers]
tenant: [
  client_keys, keys, max_open_requests, models, operator, share_cache, tokens_per_minute, weight,
]

synonyms: { alias: aliases, api_keys: api_key, model: source }
listsWithCommas: [device, rpc, tensor_split]
choices:
  chat_format: [
    hermes, llama3, mistral, mistral-args, qwen-coder, glm, gemma, deepseek, kimi, granite, lfm,
    harmony,
  ]
  flash_attention: [auto, "on", "off"]
  kernels: [auto, stock]
  kv_layout: [auto, pooled, compact, per-slot]
  kv_type: [f16, f32, q8_0, q4_0]
  load: [always, on-demand]
  log_format: [text, json]
  log_level: [debug, info, warning, error]
  policy: [cache-aware, least-load, round-robin]
  pooling: [mean, cls, last, rank, "off"]
  priority_scope: [tenant, cluster]
  reasoning: [auto, "on", "off"]
  role: [both, prefill, decode]
  rope_scaling: [none, linear, yarn]
  speculate: ["off", ngram, draft, mtp, eagle3]
  split_mode: [layer, tensor, row, none]

# What a cluster file may say on one machine, but not here.
refused:
  connect: workers join the chart's routers
  detokenizer: each router has its own
  engine_index: every replica would have the same number
  handshake: set ports.workers in the values
  host: frontends listen on their pods' addresses; set frontend.serviceType in the values
  http: set frontend.replicas in the values
  insecure: the chart always uses keys
  key: set keys.cluster or keys.existingSecret in the values
  listen: set ports.clients in the values
  name: a model has the name of its [models.NAME] table
  port: set ports.http in the values
  probe: set ports.probe in the values
  ray_address: it is for Ray
  router: frontends use the chart's routers
  tenant_keys: frontends take the tenants' keys whenever there are tenants
  tls_cert: end TLS at an Ingress
  tls_key: end TLS at an Ingress
  total_memory_mb: set each model's resources in the values
  wait_seconds: it is for Ray
