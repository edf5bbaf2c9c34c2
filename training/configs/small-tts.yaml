# The paper's Table II at a size that a CPU trains in minutes: one run for each row's tokens. Pass data.tokens=FOLDER.
output_dir: runs/small-tts
steps: 1200

config:
  hidden_size: 128
  num_hidden_layers: 3
  num_attention_heads: 2
  intermediate_size: 384
  dropout: 0.0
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

data:
  batch_positions: 3000
  max_seconds: 10
  reference_dropout: 1.0
  align_by: latents
  validation_clips: 16

optimizer:
  name: soap
  learning_rate: 4.0e-3
  betas: [0.9, 0.98]
  weight_decay: 0.1
  warmup_steps: 20
  cooldown: 0.7
  max_grad_norm: 1.0

validate_every: 400
save_every: 400
