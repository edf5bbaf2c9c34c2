# The paper's model and optimizer on any aligned tokens, saved with our sampling guards. Pass data.tokens=FOLDER.
output_dir: runs/tts
steps: 40000

data:
  batch_positions: 8000 # The paper gives no batch size. It used four GPUs.
  workers: 4

optimizer:
  name: adam
  learning_rate: 1.0e-4
  warmup_steps: 4000
  max_grad_norm: 1.0

validate_every: 2000
save_every: 2000
