"""Many small trainings at once, with Roundhouse's arithmetic and none of its machinery.

All replicas' weights are rows of one tensor, which makes it cheap to try a rule on several models, lengths
and numbers of workers.
"""
