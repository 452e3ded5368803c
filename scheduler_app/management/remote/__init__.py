"""Commands against a server elsewhere. No command is written twice.

The laptop parses the command line, and sends it over a websocket (forwarding.py). The server starts a process
for it (dashboard/api/commands.py), which parses it again, checks what the command `needs` of the user, and
runs the very same `handle` (dashboard/hosted_command.py). That process has the laptop's terminal for its
standard streams, and its `caller` reaches the laptop's files. frames.py is what passes between the two.

So a command works remotely once it says what it `needs`, and which of its options it `reads` and `writes`.
It must touch those files only through `self.caller`. What has to be done on the laptop, such as packing and
submitting a job, goes in `prepare`.

installing.py puts a server on a machine, by sending machine.py to run there.
"""
