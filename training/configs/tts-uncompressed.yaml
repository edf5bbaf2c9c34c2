# A row of the paper's Table II. Make its tokens with:
#   lace tokenize DATA FOLDER --model CODEC --segmenter dp --num-quantizers 32 --compression-rate 1
base: paper-tts.yaml
output_dir: runs/tts-uncompressed

token_options:
  compression_rate: 1.0
