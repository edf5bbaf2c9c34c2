# What the six rows of the paper's Table II share.
base: tts.yaml

token_options:
  segmenter: dp
  num_quantizers: 32

generation: # Plain nucleus sampling, without our guards.
  top_p: 0.8
  temperature: 1.0
  limit_holds: false
  protect_end: false
  repetition_window: 0
