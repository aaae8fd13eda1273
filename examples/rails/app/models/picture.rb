# frozen_string_literal: true

class Picture < ActiveRecord::Base
  has_one_attached :image

  validates :prompt, presence: true

  def finished? = state != "queued"

  def submit!(steps:)
    job = Denoised.submit(
      prompt:, steps:, preview_every: 4, priority: premium? ? :premium : :standard, user: visitor,
      idempotency_key: to_gid.to_s, webhook_url: ENV.fetch("WEBHOOK_URL", nil), metadata: { picture_id: id }
    )
    update!(job_id: job.id)
  end

  # Both FollowPictureJob and the webhook call this, and the first one wins.
  def finish!(job)
    return if finished?

    file = job.image.to_attachable if job.succeeded? # downloaded before the lock is taken
    settle!(job.state, job.error&.message) { image.attach(file) if file }
  end

  def fail!(message) = settle!(:failed, message)

  # In the shape of Denoised::Event#as_json, so that the page draws both alike.
  def status
    path = Rails.application.routes.url_helpers.rails_blob_path(image, only_path: true) if image.attached?
    { state:, error: error && { message: error }, image_url: path }
  end

  private

  def settle!(state, error)
    changed = with_lock do
      next if finished?

      yield if block_given?
      update!(state:, error:)
    end
    PictureChannel.publish(self, status) if changed
  end
end
