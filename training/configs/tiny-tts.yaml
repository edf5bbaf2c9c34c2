# A check of the pipeline, not a voice: a tiny model learns a few sentences by heart. Pass data.tokens=FOLDER.
output_dir: runs/tiny-tts
steps: 250

config:
  hidden_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  intermediate_size: 256
  dropout: 0.0

data:
  batch_positions: 2200
  reference_dropout: 1.0
  validation_clips: 0

optimizer:
  learning_rate: 3.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 10
  cooldown: 0.3
  max_grad_norm: 1.0
