# trtllm-serve's --config file.
guided_decoding_backend: xgrammar
