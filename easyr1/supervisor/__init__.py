"""Child processes that can be killed and cannot outlive the trainer: for users' scripts, stages and Ray's daemons.

    trainer               supervisor               child
    `SupervisedProcess`   `main.py`                `TrainerConnection`, and the user's script
        |--- starts ------->|--- forks, kills ------->|
        |<================ a socket pair ============>|

For a user's script, a reward or an agent, the protocol on the socket is:

1. The trainer sends the script and its settings.
2. The child imports the script, and answers `{"ready": {...}}` or `{"load_error": "..."}`.
3. The trainer sends work and the child sends results, until either end of the socket closes.

The trainer's messages are pickles. The child's are lines of JSON, so the trainer unpickles nothing that a script has
touched. What the script prints goes to standard error, and cannot reach the socket.

Nothing in this package imports torch.
"""
