-- For lists of runs by model. A request may hold \u0000, which Postgres does not read as JSON.
ALTER TABLE runs ADD COLUMN model text;

-- Row-level security would hide the rows from an UPDATE. Every request stored so far begins with its model.
ALTER TABLE runs ALTER COLUMN model TYPE text
    USING substring(left(request, 2048) FROM '^\{"model":("(?:[^"\\]|\\.)*")')::json #>> '{}';
