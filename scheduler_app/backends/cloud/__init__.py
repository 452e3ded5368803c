"""Renting machines for a run, within its budget, so that nothing is ever left billing unannounced.

provider.py     all that the rest knows of a provider; vast/ implements it
rentals.py      the records, and the rules that the other modules rely on. Read it first
budget.py       quotes, the meter, and what is held back
renter.py       chooses an offer and asks for it
fleet.py        brings a run's machines up and watches them
login.py        resets a machine's watchdog and checks its GPUs, over SSH
reconciler.py   makes the records agree with the provider's listing, and destroys what is not wanted
"""
