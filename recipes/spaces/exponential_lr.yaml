# For ppo: the rate at iteration N is start * exp(-rate * N), searched together with the discount,
# lambda, the batch size and the layer sizes. Each trial ends after a number of episodes.
env: CartPole-v1
total_episodes: 300
eval_every: 2000
eval_episodes: 5

lr: {kind: exponential, clock: iterations}
lr.start: {loguniform: [1.0e-4, 1.0e-2]}
lr.rate: {loguniform: [1.0e-3, 3.0e-1]}
gamma: {uniform: [0.9, 0.999]}
gae_lambda: {uniform: [0.8, 1.0]}
frames_per_batch: {uniform: [128, 1024]}
hidden_sizes: {choice: [[32, 32], [64, 64], [128, 128]]}
