# Tunes a saved voice's own copy of the decoder. Pass model=FOLDER, data.tokens=FOLDER and their audio as data.source=FOLDER.
model: runs/lace-mini-tts/model
output_dir: runs/tune-tts-decoder
steps: 500

decoder:
  crops: 20
  alone: true

data:
  split: train
  batch_positions: 2200
  max_seconds: 10
  reference_dropout: 0.2
  align_by: latents
  validation_clips: 8

optimizer:
  name: soap
  learning_rate: 1.0e-3
  betas: [0.95, 0.98]
  warmup_steps: 20
  cooldown: 0.8
  max_grad_norm: 1.0

validate_every: 500
save_every: 250
