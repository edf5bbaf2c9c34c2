# The bundled model that takes on a voice from 3 s. Pass data.tokens=FOLDER.
# docs/results/tts.md has the commands.
output_dir: runs/lace-small-tts
grow_from: lace-mini-tts
steps: 2200
mixed_precision: bf16

config:
  hidden_size: 256
  num_hidden_layers: 4
  num_attention_heads: 4
  intermediate_size: 768
  dropout: 0.0
  max_phonemes: 400
  focal_gamma: 0
  duration_loss_weight: 0.3
  layer_loss_decay: 0.75
  track_phonemes: true
  tie_codewords: true
  hold_token: true
  attend_to_reference: true
  reference_level: -24
  text_dropout: 0.1

generation:
  temperature: 0.8
  guidance_scale: 3.0
  protect_timing: true
  steady_timing: true
  stay_quantile: 0.65

token_options:
  compression_rate: 0.5

data:
  batch_positions: 9000
  max_seconds: 20
  reference_dropout: 0.05
  align_by: latents

optimizer:
  name: soap
  learning_rate: 2.0e-3
  betas: [0.9, 0.98]
  weight_decay: 0.1
  warmup_steps: 30
  cooldown: 0.7
  max_grad_norm: 1.0

validate_every: 500
save_every: 250
