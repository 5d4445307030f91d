#!/usr/bin/env bash
# Fills the Hugging Face cache in HF_HUB_CACHE with MODEL, or waits until that is done.
#   model-cache.sh fill | wait
set -euo pipefail

revision=${DYN_TRTLLM_REVISION:-}
tokenizer=${DYN_SIDECAR_TOKENIZER:-}
# A model is fetched once. Were its branch fetched again, new pods could differ from the old.
digest=$(printf '%s\n' "$MODEL" "$revision" "$tokenizer" | sha256sum)
marker=$HF_HUB_CACHE/complete-${digest:0:16}

fill() {
  mkdir -p "$HF_HUB_CACHE"
  if [[ $MODEL != /* ]]; then
    hf download "$MODEL" --revision "${revision:-main}" --exclude 'original/*'
  fi
  if [[ $tokenizer && $tokenizer != /* ]]; then
    hf download "$tokenizer" --exclude '*.safetensors' --exclude '*.bin' --exclude 'original/*'
  fi
  touch "$marker"
}

if [[ ! -e $marker ]]; then
  case $1 in
    fill) fill ;;
    wait)
      echo "waiting for $MODEL; see: kubectl logs --selector trtllm-sidecar/part=download" >&2
      until [[ -e $marker ]]; do sleep 1; done
      ;;
  esac
fi

# Only the user knows when a folder has been copied whole.
if [[ $1 == wait && $MODEL == /* && ! -e $MODEL/complete ]]; then
  echo "waiting for the file $MODEL/complete; create it once the model is copied there" >&2
  until [[ -e $MODEL/complete ]]; do sleep 1; done
fi
