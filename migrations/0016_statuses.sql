-- The statuses that calls, runs and actions can have. The changes between them are listed in the code, beside each enum.
ALTER TABLE calls ADD CONSTRAINT call_status CHECK (status IN (
    'pending', 'running', 'requires_action', 'succeeded', 'failed', 'denied', 'cancelled', 'outcome_unknown'));

ALTER TABLE runs ADD CONSTRAINT run_status CHECK (status IN (
    'queued', 'running', 'requires_action', 'completed', 'failed', 'cancelled'));

ALTER TABLE actions
    ADD CONSTRAINT action_status CHECK (status IN ('pending', 'approved', 'denied', 'answered', 'expired', 'cancelled')),
    ADD CONSTRAINT action_kind CHECK (kind IN ('approval', 'input', 'authorization'));
