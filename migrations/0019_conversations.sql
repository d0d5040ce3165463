-- A conversation stores its instructions once for each change. `instructions_run` is this run, or the earlier run that
-- holds them. Where it is NULL, any instructions are inside `request`.
ALTER TABLE runs ADD COLUMN instructions bytea, ADD COLUMN instructions_run text COLLATE "C";

-- What a run adds to the prompts of later runs. The first run that continues it copies this from its journal.
ALTER TABLE runs ADD COLUMN transcript bytea, ADD COLUMN reasoning bytea,
    ADD COLUMN forgets_reasoning boolean NOT NULL DEFAULT false;

ALTER TABLE runs ALTER COLUMN instructions SET STORAGE EXTERNAL, ALTER COLUMN transcript SET STORAGE EXTERNAL,
    ALTER COLUMN reasoning SET STORAGE EXTERNAL;

-- Each node polls these for all the runs and calls that something on it waits for, in one transaction across tenants.
ALTER TABLE runs ADD COLUMN latest_event bigint NOT NULL DEFAULT 0;
ALTER TABLE calls ADD COLUMN changes integer NOT NULL DEFAULT 0; -- counts the changes that do not end the call
GRANT SELECT (latest_event, wakes) ON runs TO toolway_system;
GRANT SELECT (changes) ON calls TO toolway_system;
