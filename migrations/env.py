"""Alembic's entry point. `planner.store.database.migrate` passes it an open transaction."""

from alembic import context

from planner.store.tables import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,  # SQLite can alter a table only by copying it
    transactional_ddl=True,
)
with context.begin_transaction():
    context.run_migrations()
