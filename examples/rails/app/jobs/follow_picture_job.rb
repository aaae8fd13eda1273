# frozen_string_literal: true

class FollowPictureJob < ActiveJob::Base
  # Following a job again is always safe. If the tries run out, the webhook still ends the picture.
  retry_on Denoised::Unavailable, Denoised::TimedOut, Denoised::QueueFull, attempts: 20

  discard_on(Denoised::NotFound) { |job, _error| job.arguments.first.fail!("The server no longer has this job.") }

  def perform(picture)
    job = Denoised.job(picture.job_id).wait(timeout: 10.minutes) do |event|
      # The end is announced by finish!, once the image has a URL.
      PictureChannel.publish(picture, event.as_json) unless event.job.finished?
    end
    picture.finish!(job)
  end
end
