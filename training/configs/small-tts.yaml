# The paper's Table II with a model of lace-mini-tts's size: one run for each row's tokens. Pass data.tokens=FOLDER.
output_dir: runs/small-tts
steps: 3000

config:
  hidden_size: 256
  num_hidden_layers: 4
  num_attention_heads: 4
  intermediate_size: 768
  dropout: 0.1
  max_phonemes: 400
  focal_gamma: 0
  duration_loss_weight: 0.3
  layer_loss_decay: 0.75
  track_phonemes: true
  tie_codewords: true
  hold_token: true
  text_dropout: 0.1

generation:
  temperature: 0.5
  guidance_scale: 2.0
  protect_timing: true
  steady_timing: true
  stay_quantile: 0.7

data:
  batch_positions: 12000
  reference_dropout: 1.0
  align_by: latents
  validation_clips: 16

optimizer:
  name: soap
  learning_rate: 3.0e-3
  betas: [0.9, 0.98]
  weight_decay: 0.1
  warmup_steps: 30
  cooldown: 0.7
  max_grad_norm: 1.0

validate_every: 1000
save_every: 500
