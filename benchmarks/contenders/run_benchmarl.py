from benchmarl_training import train
from turns import WORKLOAD, Turns

turns = Turns()
train(WORKLOAD, 6 * 10**8, 3e-4, 0, lambda experiment, _: turns(experiment.total_frames))
