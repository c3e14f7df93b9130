/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * mlx5-umr: any scatter list under one memory key, on NVIDIA ConnectX NICs.
 *
 * Every function that can fail returns 0 or a positive errno value, as verbs do, and leaves a
 * message for mlx5_umr_last_error(). A null pointer is refused, unless a function gives it a
 * meaning. One thread at a time may use a handle, and any number a struct mlx5_umr_nic.
 *
 * Generated from the Rust sources by cbindgen: do not edit.
 */

#ifndef MLX5_UMR_H
#define MLX5_UMR_H

/* Generated with cbindgen:0.29.4 */

#include <stddef.h>
#include <stdint.h>

/* Of <infiniband/verbs.h> and <infiniband/mlx5dv.h>. */
struct ibv_context;
struct ibv_pd;
struct ibv_qp;
struct ibv_qp_ex;
struct ibv_sge;
struct mlx5dv_mr_interleaved;

// For `mlx5_umr_key_create`: a peer may invalidate the key by a send with invalidate.
#define MLX5_UMR_KEY_REMOTE_INVALIDATE 1

// For `mlx5_umr_queue_post`: asks for no CQE. Waiting for the token asks for one then.
#define MLX5_UMR_POST_UNSIGNALLED 1

// Makes a free key live over `list`, as `mlx5dv_wr_mr_list` does.
#define MLX5_UMR_OP_LIST 1

// Makes a free key live over `strands`, `repeat` times over, as `mlx5dv_wr_mr_interleaved` does.
// The key needs one entry more than there are strands.
#define MLX5_UMR_OP_INTERLEAVED 2

// Makes a key free, whatever its state.
#define MLX5_UMR_OP_INVALIDATE 3

// A memory key that requests point at one list after another.
struct mlx5_umr_key;

// A pool of keys with a queue of its own. It picks the format for each list, and tells when the
// memory is out of every peer's reach again.
struct mlx5_umr_mapper;

// A device and one PD of it. It is the only handle that threads may share.
struct mlx5_umr_nic;

// The send side of a QP of yours, for requests on keys.
struct mlx5_umr_qp;

// A QP of ours that carries nothing but UMRs, with its CQ. It recovers from errors by itself.
struct mlx5_umr_queue;

// Registered memory, for a device that was opened by name. With a PD of your own, use MRs.
struct mlx5_umr_region;

// The sizes of a queue or a mapper. Start from `mlx5_umr_config_default()`.
struct mlx5_umr_config {
  // Pinned memory for the lists that do not fit a WQE: 16 bytes an entry in flight.
  size_t staging_bytes;
  // The dedicated QP's send ring, in blocks of 64 bytes: at most 32,768.
  uint32_t ring_blocks;
  // How long the dedicated QP may take to make room, or to drain after an error.
  uint32_t timeout_ms;
  // The keys that a mapper's pool starts with.
  uint32_t keys;
  // The entries in each of those keys.
  uint32_t key_entries;
  // Not 0 to let peers invalidate a mapper's keys.
  uint32_t remote_invalidation;
};

// A mapped list as one range: what goes to the peer, or into a work request.
struct mlx5_umr_window {
  // The address of the first byte within `key`.
  uint64_t addr;
  // Bytes.
  uint64_t length;
  // The lkey and rkey.
  uint32_t key;
};

// An RC QP of yours, in the device's PD.
//
// Create it by `mlx5dv_create_qp`, with `MLX5DV_QP_EX_WITH_RAW_WQE`,
// `MLX5DV_QP_EX_WITH_MR_LIST` and `MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE`. Its CQ stays
// yours: we never poll it.
struct mlx5_umr_qp_attr {
  // The QP.
  struct ibv_qp *qp;
  // The `max_send_wr` that creating the QP granted.
  uint32_t max_send_wr;
  // How many of those are for what goes through us, sends included. Keep your other requests
  // within the rest.
  uint32_t credits;
};

// A list to map on a QP of yours, as for `mlx5_umr_map`.
struct mlx5_umr_map_request {
  // The fragments.
  const struct ibv_sge *list;
  // Their number.
  size_t count;
  // The key's rights, as `ibv_access_flags`.
  unsigned int access;
  // Set by the post: the mapping's id.
  uint64_t mapping;
  // Set by the post. Until the post has completed, it is good for that post's sends only, and
  // for the peer that receives them.
  struct mlx5_umr_window window;
};

// What `ibv_qp_ex` needs set before one of your work requests is built.
struct mlx5_umr_wr {
  // For `wr_id`.
  uint64_t wr_id;
  // For `wr_flags`. We add the fence.
  unsigned int wr_flags;
};

// Your own work requests, which follow the UMRs under the same doorbell.
struct mlx5_umr_sends {
  // One for each work request.
  const struct mlx5_umr_wr *wrs;
  // Their number. With 0 the UMRs go alone, unsignalled.
  size_t count;
  // Makes work request `index` by `ibv_wr_send`, `ibv_wr_set_sge` and the like: exactly one,
  // and with no `ibv_wr_start` or `ibv_wr_complete`. The post has set the keys by then. It must
  // return, and must not throw.
  void (*build)(void *arg, size_t index, struct ibv_qp_ex *qp);
  // For `build`.
  void *arg;
};

// What goes to a QP of yours under one doorbell, in this order.
struct mlx5_umr_batch {
  // The lists to map.
  struct mlx5_umr_map_request *maps;
  // Their number.
  size_t map_count;
  // The mappings to revoke, behind the QP's earlier RDMA reads.
  const uint64_t *unmaps;
  // Their number.
  size_t unmap_count;
  // As for `mlx5_umr_qp_post`.
  uint64_t wr_id;
  // As for `mlx5_umr_qp_post`.
  const struct mlx5_umr_sends *sends;
};

// What stands for the requests of one post. Copy it freely; it needs no release.
struct mlx5_umr_token {
  uint64_t seal;
  uint64_t opaque[4];
};

// One change to a key. Fields that its `op` does not use are not read.
//
// A key stays on one queue until its request has ended. A request that failed on a dead queue has
// ended only once `mlx5_umr_queue_destroy` has returned 0. The device and the key's holders may
// access the memory that it names until an invalidation has ended or the key is destroyed.
struct mlx5_umr_request {
  // One of `MLX5_UMR_OP_*`.
  uint32_t op;
  // The key's rights, as `ibv_access_flags`.
  unsigned int access;
  // The key.
  struct mlx5_umr_key *key;
  // The fragments. They are read during the post only.
  const struct ibv_sge *list;
  // The pattern. It is read during the post only.
  const struct mlx5dv_mr_interleaved *strands;
  // The number of fragments or strands.
  size_t count;
  // The address that the key gives to its first byte.
  uint64_t start;
  // How often the pattern repeats.
  uint32_t repeat;
  // Set by the post: the key's new lkey and rkey. Each registration has a new tag.
  uint32_t rkey;
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The settings that a null `config` stands for.
struct mlx5_umr_config mlx5_umr_config_default(void);

// The message of this thread's last failed call, valid until its next. It is never null.
//
// `EINPROGRESS` is no failure, and leaves the message alone.
const char *mlx5_umr_last_error(void);

// Creates a free key with room for `entries`, by a firmware command.
//
// With a `slot_shift` of 0 it takes fragments of any length (KLM). With 12 to 31 it is a KSM key:
// each fragment fills one slot of `1 << slot_shift` bytes, and only the last may be shorter.
int mlx5_umr_key_create(const struct mlx5_umr_nic *nic,
                        uint32_t entries,
                        uint8_t slot_shift,
                        unsigned int flags,
                        struct mlx5_umr_key **key);

// Notes that a peer's send with invalidate has made the key free.
int mlx5_umr_key_peer_invalidated(struct mlx5_umr_key *key);

// Destroys a key whose requests have all ended. 0 confirms that nothing reaches memory through it
// any more. If the device refuses, the handle is gone all the same.
int mlx5_umr_key_destroy(struct mlx5_umr_key *key);

// Brings up a mapper and fills its pool. `config` may be null.
int mlx5_umr_mapper_create(const struct mlx5_umr_nic *nic,
                           const struct mlx5_umr_config *config,
                           struct mlx5_umr_mapper **mapper);

// Creates whatever keys mapping this list needs and the pool lacks, by firmware commands.
int mlx5_umr_mapper_prepare(struct mlx5_umr_mapper *mapper,
                            const struct ibv_sge *list,
                            size_t count,
                            unsigned int access);

// Grows the pool where it has run dry since the last call, and trims it where keys have lain
// idle. Call it now and then, outside the hot path.
int mlx5_umr_mapper_maintain(struct mlx5_umr_mapper *mapper);

// Destroys a mapper and its keys. It returns `EBUSY` while a mapping has not been reclaimed.
int mlx5_umr_mapper_destroy(struct mlx5_umr_mapper *mapper);

// Posts the UMRs that put `list` under one key, and gives the mapping's id, which is never 0.
//
// `access` is `ibv_access_flags`, without atomics. The list is read during the call only. The
// memory that it names may be accessed until `mlx5_umr_reclaim` has returned 0.
int mlx5_umr_map(struct mlx5_umr_mapper *mapper,
                 const struct ibv_sge *list,
                 size_t count,
                 unsigned int access,
                 uint64_t *mapping);

// Gives a mapping's window, once the device can use it. With a `timeout_ms` of 0 it polls, and
// may return `EINPROGRESS`; so it does for a mapping on a QP of yours.
//
// A mapping that has failed must still be unmapped and reclaimed.
int mlx5_umr_wait(struct mlx5_umr_mapper *mapper,
                  uint64_t mapping,
                  uint32_t timeout_ms,
                  struct mlx5_umr_window *window);

// Starts to revoke a mapping, unless that has been done. It never waits.
int mlx5_umr_unmap(struct mlx5_umr_mapper *mapper, uint64_t mapping);

// As `mlx5_umr_unmap` but with no UMR, when you have seen the successful receive of a send that
// invalidated `rkey`. Any other key than the mapping's is refused.
int mlx5_umr_peer_invalidated(struct mlx5_umr_mapper *mapper, uint64_t mapping, uint32_t rkey);

// Ends an unmapped mapping. 0 confirms that its key is dead, so its memory is yours again. With a
// `timeout_ms` of 0 it polls, and may return `EINPROGRESS`; so it does while a request on a QP of
// yours has not been reported complete.
//
// `ENOTRECOVERABLE` ends the mapping too, but the device may reach its memory until the MRs are
// deregistered.
int mlx5_umr_reclaim(struct mlx5_umr_mapper *mapper, uint64_t mapping, uint32_t timeout_ms);

// Lets the mapper post on a QP of yours, and gives the id by which it knows that QP.
int mlx5_umr_mapper_attach(struct mlx5_umr_mapper *mapper,
                           const struct mlx5_umr_qp_attr *attr,
                           uint64_t *qp);

// Posts a batch on an attached QP. It never waits.
//
// If it fails, no list is mapped and nothing is sent, but some of `unmaps` may have been unmapped
// as by `mlx5_umr_unmap`; the same batch can be posted again. `EINPROGRESS` means that one of
// `unmaps` has a request on another queue that has not ended.
int mlx5_umr_mapper_post(struct mlx5_umr_mapper *mapper,
                         uint64_t qp,
                         const struct mlx5_umr_batch *batch,
                         struct mlx5_umr_token *token);

// As `mlx5_umr_qp_completed`. The mappings of those posts are ready now, and those that they
// unmapped can be reclaimed.
int mlx5_umr_mapper_completed(struct mlx5_umr_mapper *mapper,
                              uint64_t qp,
                              const struct mlx5_umr_token *token);

// Forgets a QP, once nothing posted through the mapper can still run on it: all has completed, or
// the QP gave an error, or it was reset or destroyed.
//
// Every mapping that was made on the QP is revoked. Unmap and reclaim each as usual.
int mlx5_umr_mapper_detach(struct mlx5_umr_mapper *mapper, uint64_t qp);

// Works in your context and PD, which stay yours and must outlive all that is made from `nic`.
int mlx5_umr_nic_borrow(struct ibv_context *context, struct ibv_pd *pd, struct mlx5_umr_nic **nic);

// Opens a device with a PD of its own: `mlx5_0` and the like, `vfio:PCI_ADDRESS`, or the software
// ConnectX as `sim` or `sim-privileged`.
int mlx5_umr_nic_open(const char *name, struct mlx5_umr_nic **nic);

// Gives up the handle. The device closes with the last object that was made from it.
int mlx5_umr_nic_close(struct mlx5_umr_nic *nic);

// Reads `length` bytes at `addr` within `rkey` by RDMA, as a peer would, and waits for them.
//
// It brings up a QP for the purpose, so it is for tests.
int mlx5_umr_nic_read(const struct mlx5_umr_nic *nic,
                      uint32_t rkey,
                      uint64_t addr,
                      void *buffer,
                      size_t length);

// Registers memory as `ibv_reg_mr` does. It must stay mapped until the region is destroyed.
int mlx5_umr_region_create(const struct mlx5_umr_nic *nic,
                           void *addr,
                           size_t length,
                           unsigned int access,
                           uint32_t *lkey,
                           struct mlx5_umr_region **region);

// Ends a registration. If that fails, the region lives on.
int mlx5_umr_region_destroy(struct mlx5_umr_region *region);

// Starts to post on a QP of yours. Of `config`, which may be null, only the staging applies.
int mlx5_umr_qp_attach(const struct mlx5_umr_nic *nic,
                       const struct mlx5_umr_qp_attr *attr,
                       const struct mlx5_umr_config *config,
                       struct mlx5_umr_qp **qp);

// Posts all the requests and your `sends` behind them under one doorbell, or nothing. It never
// waits: after `EAGAIN`, report a completion and post again.
//
// With null `sends` the post ends in a completion. Completions of ours carry `wr_id`, and have the
// opcode `IBV_WC_DRIVER2`. With `sends` only a failed one of ours has a completion.
int mlx5_umr_qp_post(struct mlx5_umr_qp *qp,
                     struct mlx5_umr_request *requests,
                     size_t count,
                     uint64_t wr_id,
                     const struct mlx5_umr_sends *sends,
                     struct mlx5_umr_token *token);

// Reports that you have seen a successful completion of the last work request of a token, or of a
// later one. That frees the room of that post and of all before it.
int mlx5_umr_qp_completed(struct mlx5_umr_qp *qp, const struct mlx5_umr_token *token);

// Gives up the handle, once nothing posted through it can still run: all has completed, or the QP
// gave an error, or it was reset or destroyed. This revokes no key.
int mlx5_umr_qp_detach(struct mlx5_umr_qp *qp);

// Brings up a queue. `config` may be null.
int mlx5_umr_queue_create(const struct mlx5_umr_nic *nic,
                          const struct mlx5_umr_config *config,
                          struct mlx5_umr_queue **queue);

// Posts all the requests under one doorbell, or none of them. It never waits: after `EAGAIN`,
// wait for an earlier token and post again.
int mlx5_umr_queue_post(struct mlx5_umr_queue *queue,
                        struct mlx5_umr_request *requests,
                        size_t count,
                        unsigned int flags,
                        struct mlx5_umr_token *token);

// Says how a token's requests ended, and frees their room. With a `timeout_ms` of 0 it polls, and
// may return `EINPROGRESS`. After `ETIMEDOUT` the requests may still run, and the token holds.
int mlx5_umr_queue_wait(struct mlx5_umr_queue *queue,
                        const struct mlx5_umr_token *token,
                        uint32_t timeout_ms);

// Destroys a queue. 0 confirms that none of its requests can still run. If the device refuses,
// the handle is gone all the same.
int mlx5_umr_queue_destroy(struct mlx5_umr_queue *queue);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* MLX5_UMR_H */
