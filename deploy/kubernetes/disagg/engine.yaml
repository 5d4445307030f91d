# trtllm-serve's --config file.
guided_decoding_backend: xgrammar
cache_transceiver_config:
  backend: NIXL
