-- Payloads are sealed under their tenant's key, so their columns hold bytes. What is already there stays plain text,
-- which workers seal in the background. Ciphertext does not compress, so Postgres need not try.

ALTER TABLE calls
    ALTER COLUMN arguments TYPE bytea USING convert_to(arguments, 'UTF8'),
    ALTER COLUMN result TYPE bytea USING convert_to(result, 'UTF8'),
    ALTER COLUMN error TYPE bytea USING convert_to(error, 'UTF8'),
    ADD COLUMN request_id text,
    ADD COLUMN key_id text,
    ADD COLUMN trace_id text,
    ADD COLUMN server_target text; -- a digest of where a durable call is meant to go
ALTER TABLE runs
    ALTER COLUMN request TYPE bytea USING convert_to(request, 'UTF8'),
    ALTER COLUMN summary TYPE bytea USING convert_to(summary, 'UTF8');
ALTER TABLE run_events
    ALTER COLUMN data TYPE bytea USING convert_to(data, 'UTF8'),
    ALTER COLUMN entry TYPE bytea USING convert_to(entry, 'UTF8');
ALTER TABLE actions
    ALTER COLUMN request TYPE bytea USING convert_to(request, 'UTF8'),
    ALTER COLUMN answer TYPE bytea USING convert_to(answer, 'UTF8');
ALTER TABLE deliveries ALTER COLUMN payload TYPE bytea USING convert_to(payload, 'UTF8');
ALTER TABLE credentials ALTER COLUMN failure TYPE bytea USING convert_to(failure, 'UTF8');

ALTER TABLE calls ALTER COLUMN arguments SET STORAGE EXTERNAL, ALTER COLUMN result SET STORAGE EXTERNAL;
ALTER TABLE result_parts ALTER COLUMN part SET STORAGE EXTERNAL;
ALTER TABLE runs ALTER COLUMN request SET STORAGE EXTERNAL, ALTER COLUMN summary SET STORAGE EXTERNAL;
ALTER TABLE run_events ALTER COLUMN data SET STORAGE EXTERNAL, ALTER COLUMN entry SET STORAGE EXTERNAL;

-- A sealed payload is the byte 2, a nonce of 12 bytes, the ciphertext and a tag of 16 bytes.
CREATE FUNCTION is_plain(payload bytea) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN substring(payload FOR 1) <> '\x02'::bytea;
CREATE FUNCTION opened_length(payload bytea) RETURNS integer LANGUAGE sql IMMUTABLE
    RETURN octet_length(payload) - 29;

-- True for the tenants that exist now, until their payloads have been sealed.
ALTER TABLE tenants ADD COLUMN has_plain_payloads boolean NOT NULL DEFAULT true;
ALTER TABLE tenants ALTER COLUMN has_plain_payloads SET DEFAULT false;

GRANT UPDATE (data, entry) ON run_events TO toolway_tenant;
GRANT UPDATE (part), DELETE ON result_parts TO toolway_tenant;
GRANT INSERT (request_id, key_id, trace_id, arguments, result) ON calls TO toolway_system;

-- A node of 0.1.0 can read none of this. It writes no release into its row, so it fails to start.
DELETE FROM nodes;
ALTER TABLE nodes ADD COLUMN release text,
    ADD CONSTRAINT "Toolway 0.1.0 cannot run on this database" CHECK (release IS NOT NULL);
