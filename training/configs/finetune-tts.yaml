# Your own voice, from about five minutes of clips with their texts. Pass data.source=FOLDER.
# Use a voice only with its owner's consent.
model: lace-mini-tts
output_dir: runs/finetune-tts
steps: 400
# This, the speeds and the low learning rate keep the model from learning so few clips by heart.
freeze_text: true

decoder:
  crops: 36

data:
  speeds: [0.93, 0.95, 0.97, 0.99, 1.01, 1.03, 1.05, 1.07]
  batch_positions: 3000
  # The new voice is then the model's own, with a reference or without.
  reference_dropout: 0.5
  align_by: latents
  validation_clips: 4

optimizer:
  name: soap
  learning_rate: 2.0e-4
  betas: [0.9, 0.98]
  warmup_steps: 10
  cooldown: 0.7
  max_grad_norm: 1.0

log_every: 10
validate_every: 100
save_every: 50
