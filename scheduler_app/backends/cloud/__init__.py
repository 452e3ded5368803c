"""Renting machines for a run, within its budget, so that nothing is ever left billing unannounced.

provider.py     all that the rest knows of a provider; vast/ implements it
registry.py     gives the provider to use
rentals.py      the records, and the rules that the other modules rely on. Read it first
budget.py       quotes, the meter, and what is held back
job_needs.py    what a job's source and earlier runs say that it needs
torch_builds.py which GPUs and drivers its torch can use
speed_up.py     what more workers are worth, by the length of their rounds
links.py        how near machines are, and which of them would merge
traffic.py      what merging on one of them moves and costs
choice.py       which offers to rent together
quoting.py      the one quote, for submitting, changing, resuming and a dry run
places.py       which rank is on which machine
waiting.py      the machines that wait for their user's next run, and how it takes them
renter.py       takes one of those, or asks for a new one
fleet.py        brings a run's machines up
watch.py        releases those that it should not keep
check_ins.py    logs in to them regularly
login.py        resets a machine's watchdog, over SSH
fitness.py      checks its GPUs with worker/boot/gpu_check.py, and installs a compiler
stragglers.py   finds a machine that is worth replacing for its slowness
dear_traffic.py warns of a live run whose traffic is dear
reconciler.py   makes the records agree with the provider's listing, and destroys what is not wanted
"""
