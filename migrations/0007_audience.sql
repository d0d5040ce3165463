-- Postgres takes the columns of a plain unique index for a key, and locks a row whose key is set as if it were being
-- deleted. The call log skips such a tenant. A partial index is no key.
ALTER TABLE tenants DROP CONSTRAINT one_tenant_per_audience;
CREATE UNIQUE INDEX one_tenant_per_audience ON tenants (issuer, audience) WHERE issuer IS NOT NULL;
