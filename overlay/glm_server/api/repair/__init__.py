"""Makes a conversation readable for the model, in place of refusing it.

An agent resends its whole history, so one refused message would end the conversation for good.
"""
