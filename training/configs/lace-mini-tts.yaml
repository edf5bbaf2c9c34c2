# The bundled voice, from scratch. Pass data.tokens=FOLDER; docs/tts.md gives the commands that make its tokens.
output_dir: runs/lace-mini-tts
steps: 6500

config:
  hidden_size: 192
  num_hidden_layers: 4
  num_attention_heads: 4
  intermediate_size: 512
  dropout: 0.0
  max_phonemes: 200
  focal_gamma: 0
  duration_loss_weight: 0.3
  track_phonemes: true
  tie_codewords: true
  hold_token: true
  text_dropout: 0.12

generation:
  temperature: 0.5
  guidance_scale: 2.0
  protect_timing: true

token_options:
  num_quantizers: 4
  compression_rate: 0.5

data:
  batch_positions: 3600
  reference_dropout: 0.2
  default_speaker: ljspeech

optimizer:
  name: soap
  learning_rate: 3.0e-3
  betas: [0.9, 0.98]
  weight_decay: 0.1
  warmup_steps: 30
  cooldown: 0.7
  max_grad_norm: 1.0

validate_every: 500
save_every: 250
