# For prefill engines, in addition to engine.yaml.
disable_overlap_scheduler: true
max_num_tokens: 16384
