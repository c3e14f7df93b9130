#include <stddef.h>
#include <infiniband/mlx5dv.h>

/* Part of libibverbs' stable interface, but declared in a header that is not installed. */
const char *ibv_get_sysfs_path(void);

/* The extended operations lie in front of the ibv_context, and new ones are added at the far end.
 * Their distances spare us struct verbs_context and the hundred types that it names. */
#define BYTES_BEFORE_CONTEXT(member) \
	(offsetof(struct verbs_context, context) - offsetof(struct verbs_context, member))

enum {
	VERBS_CONTEXT_SZ = BYTES_BEFORE_CONTEXT(sz),
	VERBS_CONTEXT_ALLOC_TD = BYTES_BEFORE_CONTEXT(alloc_td),
	VERBS_CONTEXT_DEALLOC_TD = BYTES_BEFORE_CONTEXT(dealloc_td),
	VERBS_CONTEXT_ALLOC_PARENT_DOMAIN = BYTES_BEFORE_CONTEXT(alloc_parent_domain),
};
