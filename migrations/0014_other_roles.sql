-- Row-level security on the last tables without it. A role that has no policy can then neither read nor write their
-- rows, whatever it is granted. The owner is not bound here, since it has to record and to check migrations.

ALTER TABLE nodes ENABLE ROW LEVEL SECURITY;
CREATE POLICY system ON nodes TO toolway_system USING (true);

ALTER TABLE changes ENABLE ROW LEVEL SECURITY;
CREATE POLICY tenant ON changes FOR INSERT TO toolway_tenant WITH CHECK (true);
CREATE POLICY system ON changes TO toolway_system USING (true);

-- A node reads this as its own user, which need not be the owner.
ALTER TABLE _sqlx_migrations ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON _sqlx_migrations FOR SELECT USING (true);
